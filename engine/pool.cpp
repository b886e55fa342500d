// The pool: blocks in power-of-two sizes. Small ones are cached by each thread and move between threads in batches.
#include <weft/detail/pooled.hpp>

#include <pthread.h>
#include <sys/mman.h>

#include <array>
#include <bit>
#include <mutex>
#include <new>

#include "engine/system.hpp"

namespace weft::detail {
namespace {

constexpr unsigned smallest_shift = 6;
constexpr unsigned small_classes = 7;  // Up to 4 KiB.
constexpr unsigned classes = 19;       // Up to 16 MiB; larger blocks go straight to the heap.
constexpr unsigned batch = 32;
/// A thread holds back under two batches, so with four in a slab a steady flow between threads needs no second one.
constexpr unsigned batches_per_slab = 4;
constexpr std::size_t kept_bytes_per_large_class = std::size_t{32} << 20U;
constexpr std::align_val_t alignment{cache_line};

struct FreeBlock {
  FreeBlock* next;
  FreeBlock* next_batch;
  unsigned batch_size;
};

struct Depot {
  std::mutex mutex;
  FreeBlock* batches = nullptr;
  std::size_t count = 0;

  void push(FreeBlock* first) {
    first->next_batch = std::exchange(batches, first);
    ++count;
  }
  FreeBlock* pop() {
    if (batches == nullptr) return nullptr;
    --count;
    return std::exchange(batches, batches->next_batch);
  }
};

struct Cache {
  FreeBlock* first;
  unsigned size;
};

constinit std::array<Depot, classes> depots{};
constinit thread_local std::array<Cache, small_classes> caches{};

unsigned class_of(std::size_t size) {
  return static_cast<unsigned>(std::bit_width((size - (size != 0 ? 1 : 0)) >> smallest_shift));
}
std::size_t size_of(unsigned size_class) { return std::size_t{1} << (size_class + smallest_shift); }

/// Moves the first `count` cached blocks to the depot.
[[gnu::noinline]] void spill(unsigned size_class, unsigned count) {
  Cache& cache = caches[size_class];
  FreeBlock* first = cache.first;
  FreeBlock* last = first;
  for (unsigned i = 1; i < count; ++i) last = last->next;
  cache.first = std::exchange(last->next, nullptr);
  cache.size -= count;
  first->batch_size = count;
  const std::scoped_lock lock{depots[size_class].mutex};
  depots[size_class].push(first);
}

[[gnu::noinline]] void spill_at_thread_exit() {
  static const ThreadExitHook hook{[](void* /*unused*/) {
    for (unsigned size_class = 0; size_class < small_classes; ++size_class) {
      if (caches[size_class].size != 0) spill(size_class, caches[size_class].size);
    }
  }};
  hook.arm();
}

[[gnu::noinline]] void refill(unsigned size_class) {
  spill_at_thread_exit();
  Depot& depot = depots[size_class];
  const std::scoped_lock lock{depot.mutex};
  if (depot.batches == nullptr) {
    const std::size_t size = size_of(size_class);
    auto* slab = static_cast<std::byte*>(::operator new(size * batch * batches_per_slab, alignment));
    for (std::size_t start = std::size_t{batches_per_slab} * batch; start != 0; start -= batch) {
      FreeBlock* first = nullptr;
      for (std::size_t i = 1; i <= batch; ++i) first = new (slab + (start - i) * size) FreeBlock{first, nullptr, batch};
      depot.push(first);
    }
  }
  FreeBlock* first = depot.pop();
  caches[size_class] = {first, first->batch_size};
}

[[gnu::noinline]] void* allocate_large(unsigned size_class, std::size_t size) {
  if (size_class >= classes) {
    void* block = ::operator new(size, std::align_val_t{huge_page});
    ::madvise(block, size, MADV_HUGEPAGE);  // Fewer faults on first touch, if the system agrees.
    return block;
  }
  {
    const std::scoped_lock lock{depots[size_class].mutex};
    if (FreeBlock* block = depots[size_class].pop()) return block;
  }
  return ::operator new(size_of(size_class), alignment);
}

[[gnu::noinline]] void free_large(unsigned size_class, void* block) {
  if (size_class >= classes) return ::operator delete(block, std::align_val_t{huge_page});
  {
    Depot& depot = depots[size_class];
    const std::scoped_lock lock{depot.mutex};
    if (depot.count * size_of(size_class) < kept_bytes_per_large_class) return depot.push(new (block) FreeBlock{});
  }
  ::operator delete(block, alignment);
}

}  // namespace

void* pool_allocate(std::size_t size) {
  if constexpr (address_sanitizer) return ::operator new(size, alignment);  // So that it sees each block's life.
  const unsigned size_class = class_of(size);
  if (size_class >= small_classes) return allocate_large(size_class, size);
  Cache& cache = caches[size_class];
  if (cache.size == 0) [[unlikely]]
    refill(size_class);
  --cache.size;
  return std::exchange(cache.first, cache.first->next);
}

void pool_free(void* block, std::size_t size) noexcept {
  if constexpr (address_sanitizer) return ::operator delete(block, alignment);
  const unsigned size_class = class_of(size);
  if (size_class >= small_classes) return free_large(size_class, block);
  Cache& cache = caches[size_class];
  auto* freed = new (block) FreeBlock;
  freed->next = std::exchange(cache.first, freed);
  if (++cache.size == 2 * batch) [[unlikely]]
    spill(size_class, batch);
  // A thread that only frees never refills, so it is enrolled here.
  static constinit thread_local bool enrolled = false;
  if (!enrolled) [[unlikely]] {
    enrolled = true;
    spill_at_thread_exit();
  }
}

}  // namespace weft::detail
