// The pool: blocks in power-of-two sizes. Small ones are cached by each thread and move between threads in batches.
#include <weft/detail/pooled.hpp>

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <vector>

#include "engine/support/fork.hpp"
#include "engine/support/pool_trim.hpp"
#include "engine/support/system.hpp"

namespace weft::detail {
namespace {

constexpr unsigned smallest_shift = 6;
constexpr unsigned small_classes = PoolCache::classes;
constexpr unsigned classes = 19;  // Up to 16 MiB; larger blocks go straight to the heap.
constexpr unsigned batch = 32;
/// A thread starts by holding back two batches, so with four in a slab a steady flow between threads needs no second.
constexpr unsigned batches_per_slab = 4;
constexpr std::size_t blocks_per_slab = std::size_t{batch} * batches_per_slab;
/// So many free bytes of one small size are never given back.
constexpr std::size_t kept_bytes = 4 * mib;
constexpr std::align_val_t alignment{cache_line};

struct FreeBlock {
  FreeBlock* next;
  FreeBlock* next_batch;
  unsigned batch_size;
};

struct SharedFreeList {
  ProcessMutex mutex;
  FreeBlock* batches = nullptr;
  std::size_t count = 0;
  std::size_t least_count = 0;  // Since the last `trim_pool`.
  std::size_t scattered = 0;    // The batches that were left after it, since blocks in use lie among theirs.
  std::vector<std::byte*>* empty_slabs = nullptr;  // Their pages have been given back. It outlives the statics.

  void push(FreeBlock* first) {
    first->next_batch = std::exchange(batches, first);
    ++count;
  }
  FreeBlock* pop() {
    if (batches == nullptr) return nullptr;
    least_count = std::min(least_count, --count);
    return std::exchange(batches, batches->next_batch);
  }
};

constinit std::array<SharedFreeList, classes> shared_lists{};
constinit std::atomic<bool> has_surplus{false};  // Relaxed: only a hint.

/// A thread that runs out of blocks after it has given some away has more in use at once than its cache holds. That
/// cache then grows, or its blocks would wander between cores, through a lock that all threads share.
struct CacheLimit {
  static constexpr std::size_t most_bytes = 256 * kib;
  std::size_t blocks = std::size_t{2} * batch;
  bool has_spilled = false;
};
constinit thread_local std::array<CacheLimit, small_classes> cache_limits{};

std::size_t size_of(unsigned size_class) { return std::size_t{1} << (size_class + smallest_shift); }

bool is_surplus(unsigned size_class, std::size_t batches) {
  return batches > shared_lists[size_class].scattered + kept_bytes / (batch * size_of(size_class));
}

/// Moves up to `count` cached blocks to the shared list.
void spill(unsigned size_class, unsigned count) {
  PoolCache& cache = pool_caches[size_class];
  auto* first = static_cast<FreeBlock*>(cache.first);
  if (first == nullptr) return;
  FreeBlock* last = first;
  unsigned moved = 1;
  for (; moved < count && last->next != nullptr; ++moved) last = last->next;
  cache.first = std::exchange(last->next, nullptr);
  first->batch_size = moved;
  const std::scoped_lock lock{shared_lists[size_class].mutex};
  shared_lists[size_class].push(first);
  if (is_surplus(size_class, shared_lists[size_class].count)) has_surplus.store(true, std::memory_order_relaxed);
}

void spill_at_thread_exit() {
  const ThreadExitHook& hook = made_once([] {
    return ThreadExitHook{[](void* /*unused*/) {
      for (unsigned size_class = 0; size_class < small_classes; ++size_class) {
        while (pool_caches[size_class].first != nullptr) spill(size_class, batch);
        pool_caches[size_class].room = 0;
      }
    }};
  });
  hook.arm();
}

/// Fewer faults on first touch, and fewer misses of the TLB ever after, if the system agrees.
std::byte* allocate_huge(std::size_t size) {
  void* block = ::operator new(size, std::align_val_t{huge_page});
  ::madvise(block, size, MADV_HUGEPAGE);
  return static_cast<std::byte*>(block);
}

/// A process with deep queues walks its blocks in no order, so all slabs but the first few lie in huge pages.
std::byte* allocate_slab(std::size_t size) {
  static constinit ProcessMutex mutex;
  static constinit std::size_t total = 0;
  static constinit std::span<std::byte> room;
  const std::scoped_lock lock{mutex};
  total += size;
  if (total < huge_page) return static_cast<std::byte*>(::operator new(size, alignment));
  if (room.size() < size) room = {allocate_huge(huge_page), huge_page};
  return std::exchange(room, room.subspan(size)).data();
}

void refill(unsigned size_class) {
  spill_at_thread_exit();
  SharedFreeList& shared = shared_lists[size_class];
  const std::scoped_lock lock{shared.mutex};
  if (shared.batches == nullptr) {
    const std::size_t size = size_of(size_class);
    const bool has_empty = shared.empty_slabs != nullptr && !shared.empty_slabs->empty();
    std::byte* slab = has_empty ? shared.empty_slabs->back() : allocate_slab(size * blocks_per_slab);
    if (has_empty) shared.empty_slabs->pop_back();
    shared.scattered = 0;
    for (std::size_t start = blocks_per_slab; start != 0; start -= batch) {
      FreeBlock* first = nullptr;
      for (std::size_t i = 1; i <= batch; ++i) first = new (slab + (start - i) * size) FreeBlock{first, nullptr, batch};
      shared.push(first);
    }
  }
  FreeBlock* first = shared.pop();
  CacheLimit& limit = cache_limits[size_class];
  if (std::exchange(limit.has_spilled, false) && limit.blocks * size_of(size_class) < CacheLimit::most_bytes)
    limit.blocks *= 2;
  pool_caches[size_class] = {first, limit.blocks - first->batch_size};
}

void drop_pages(std::span<std::byte> memory) {
  const std::span<std::byte> pages = whole_pages(memory);
  ::madvise(pages.data(), pages.size(), MADV_DONTNEED);
}

/// Every run of free blocks as long as a slab becomes an empty slab.
void trim_small(unsigned size_class) {
  SharedFreeList& shared = shared_lists[size_class];
  const std::size_t size = size_of(size_class);
  if (shared.empty_slabs == nullptr) shared.empty_slabs = new std::vector<std::byte*>;
  shared.empty_slabs->reserve(shared.empty_slabs->size() + shared.count / batches_per_slab);
  std::vector<std::byte*> blocks;
  blocks.reserve(shared.count * batch);
  while (FreeBlock* block = shared.pop()) {
    for (; block != nullptr; block = block->next) blocks.push_back(reinterpret_cast<std::byte*>(block));
  }
  std::ranges::sort(blocks);
  for (std::size_t at = 0; at < blocks.size();) {
    const std::size_t last = at + blocks_per_slab - 1;
    if (last < blocks.size() && blocks[last] == blocks[at] + (last - at) * size) {
      drop_pages({blocks[at], blocks_per_slab * size});
      shared.empty_slabs->push_back(blocks[at]);
      at = last + 1;
      continue;
    }
    FreeBlock* rest = shared.batches != nullptr && shared.batches->batch_size < batch ? shared.pop() : nullptr;
    shared.push(new (blocks[at++]) FreeBlock{rest, nullptr, rest != nullptr ? rest->batch_size + 1 : 1});
  }
  shared.scattered = shared.count;
  drop_pages(std::as_writable_bytes(std::span{blocks}));  // The heap would keep them.
}

void* allocate_large(unsigned size_class, std::size_t size) {
  if (size_class >= classes) return allocate_huge(size);
  {
    const std::scoped_lock lock{shared_lists[size_class].mutex};
    if (FreeBlock* block = shared_lists[size_class].pop()) return block;
  }
  return ::operator new(size_of(size_class), alignment);
}

void free_large(unsigned size_class, void* block) {
  if (size_class >= classes) return ::operator delete(block, std::align_val_t{huge_page});
  // A burst on many tcp connections takes blocks of these sizes for each, which must not stay when they go idle.
  const std::size_t size = size_of(size_class);
  const bool comes_in_bursts = size == 256 * kib || size == 512 * kib;
  {
    SharedFreeList& shared = shared_lists[size_class];
    const std::scoped_lock lock{shared.mutex};
    if (shared.count * size < (comes_in_bursts ? 16 : 32) * mib) return shared.push(new (block) FreeBlock{});
  }
  if (comes_in_bursts) drop_pages({static_cast<std::byte*>(block), size});  // The heap would keep them.
  ::operator delete(block, alignment);
}

}  // namespace

constinit thread_local std::array<PoolCache, PoolCache::classes> pool_caches{};

bool pool_has_surplus() noexcept { return has_surplus.load(std::memory_order_relaxed); }

void trim_pool() noexcept {
  has_surplus.store(false, std::memory_order_relaxed);
  bool has_trimmed = false;
  for (unsigned size_class = 0; size_class < classes; ++size_class) {
    SharedFreeList& shared = shared_lists[size_class];
    const std::scoped_lock lock{shared.mutex};
    if (size_class >= small_classes) {  // The burst's tables were of these sizes.
      for (FreeBlock* block = shared.batches; has_trimmed && block != nullptr; block = block->next_batch)
        drop_pages(std::span{reinterpret_cast<std::byte*>(block), size_of(size_class)}.subspan(sizeof *block));
      continue;
    }
    if (is_surplus(size_class, shared.least_count)) {
      try {
        trim_small(size_class);
        has_trimmed = true;
      } catch (const std::bad_alloc&) {  // Nothing has changed.
      }
    }
    shared.least_count = shared.count;
    if (is_surplus(size_class, shared.count)) has_surplus.store(true, std::memory_order_relaxed);
  }
}

// Under AddressSanitizer the caches stay empty and without room, so that it sees each block's life.

void* pool_allocate_slowly(std::size_t size) {
  if constexpr (address_sanitizer) return ::operator new(size, alignment);
  const unsigned size_class = PoolCache::class_of(size);
  if (size_class >= small_classes) return allocate_large(size_class, size);
  refill(size_class);
  return pool_allocate(size);
}

void pool_free_slowly(void* block, std::size_t size) noexcept {
  if constexpr (address_sanitizer) return ::operator delete(block, alignment);
  const unsigned size_class = PoolCache::class_of(size);
  if (size_class >= small_classes) return free_large(size_class, block);
  spill_at_thread_exit();
  cache_limits[size_class].has_spilled |= pool_caches[size_class].first != nullptr;
  spill(size_class, batch);
  pool_caches[size_class].room = batch;
  pool_free(block, size);
}

}  // namespace weft::detail
