// Weft's own kernels. They are compiled to a fat binary that the library embeds, so it needs no CUDA runtime.
#include <weft/device.hpp>

#include "device/kernels/page_loops.hpp"

namespace weft::detail::kernels {
namespace {

constexpr std::uint32_t warp_size = 32;

/// For the block's first `copy_threads`: large items are copied together, and small ones by a warp each.
template <class ItemAt>
WEFT_DEVICE void copy_items(std::uint32_t count, std::uint32_t per_block, ItemAt item_at) {
  constexpr std::uint32_t warps = copy_threads / warp_size;
  const bool is_dealt = per_block >= warps;
  const std::uint32_t threads = is_dealt ? warp_size : copy_threads;
  for (std::uint32_t i = is_dealt ? threadIdx.x / warp_size : 0; i < count; i += is_dealt ? warps : 1) {
    const Item item = item_at(i);
    device::detail::copy_bytes(item.to, item.from, static_cast<std::uint32_t>(item.size), threadIdx.x & (threads - 1),
                               threads);
  }
}

/// The addresses of the tiles that a block copies in one round.
struct Batch {
  std::uint64_t addresses[2][CopyPages::most_per_block];  ///< To, and from.
  std::uint32_t first;
  std::uint32_t count;
};

/// Aligned pieces of up to a tile, as one run of vectors: no thread idles, however small they are.
WEFT_DEVICE void copy_aligned(const Batch& batch, std::uint32_t per_piece) {
  constexpr std::uint32_t in_flight = 8;  // With 4, an H200 reaches 86% of a plain copy, and with 8 it reaches 93%.
  // Multiplying by this divides exactly, for numbers as small as these.
  const std::uint32_t inverse = 0x80000000U / per_piece + 1;
  const auto vector = [&](int side, std::uint32_t place) {
    const std::uint32_t piece = __umulhi(2 * place, inverse);
    return reinterpret_cast<uint4*>(batch.addresses[side][piece]) + (place - piece * per_piece);
  };
  const std::uint32_t count = batch.count * per_piece;
  for (std::uint32_t at = threadIdx.x; at < count; at += in_flight * copy_threads) {
    uint4 vectors[in_flight];
#pragma unroll
    for (std::uint32_t i = 0, place = at; i < in_flight; ++i, place += copy_threads) {
      if (place < count) vectors[i] = *vector(1, place);
    }
#pragma unroll
    for (std::uint32_t i = 0, place = at; i < in_flight; ++i, place += copy_threads) {
      if (place < count) *vector(0, place) = vectors[i];
    }
  }
}

WEFT_DEVICE void copy_batch(const CopyPages& pages, const Batch& batch) {
  if (pages.is_aligned && pages.tiles_per_piece == 1)
    return copy_aligned(batch, static_cast<std::uint32_t>(pages.piece_size / sizeof(uint4)));
  copy_items(batch.count, pages.per_block, [&](std::uint32_t i) {
    return Item{reinterpret_cast<std::byte*>(batch.addresses[0][i]),
                reinterpret_cast<const std::byte*>(batch.addresses[1][i]), pages.size_of(batch.first + i)};
  });
}

/// For the two warps beyond `copy_threads`, which take one side each.
WEFT_DEVICE void find_batch(const CopyPages& pages, std::uint32_t number, Batch& batch) {
  const std::uint32_t side = (threadIdx.x - copy_threads) / warp_size;
  const std::uint64_t first = min(std::uint64_t{number} * pages.per_block, std::uint64_t{pages.tiles});
  const std::uint32_t count = min(static_cast<std::uint32_t>(pages.tiles - first), pages.per_block);
  for (std::uint32_t i = threadIdx.x % warp_size; i < count; i += warp_size)
    batch.addresses[side][i] = pages.address(side == 0 ? pages.to : pages.from, static_cast<std::uint32_t>(first) + i);
  if (threadIdx.x != copy_threads) return;
  batch.first = static_cast<std::uint32_t>(first);
  batch.count = count;
}

/// For one thread of each block. The first to come asks over the bus, and the others wait for its verdict.
WEFT_DEVICE bool is_vetoed(const Mark& mark) {
  constexpr std::uint32_t asking = 1, allowed = 2, vetoed = 3;
  if (mark.veto == nullptr) return false;
  volatile std::uint32_t& verdict = mark.counts->verdict;
  std::uint32_t known = gridDim.x == 1 ? 0 : atomicCAS(&mark.counts->verdict, 0, asking);
  if (known == 0) {
    device::detail::store_relaxed(mark.begun, mark.count);
    __threadfence_system();  // Either the owner sees that this kernel runs, or this sees the owner's veto.
    known = device::detail::load_relaxed(mark.veto) >= mark.count ? vetoed : allowed;
    verdict = known;
  }
  while (known == asking) known = verdict;
  return known == vetoed;
}

/// After a barrier of the block.
WEFT_DEVICE void finish(const Mark& mark) {
  if (threadIdx.x != 0) return;
  __threadfence();  // The last block sees the others' copies, and passes them on with its release.
  if (atomicInc(&mark.counts->finished_blocks, gridDim.x - 1) != gridDim.x - 1) return;
  mark.counts->taken_batches = 0;
  mark.counts->verdict = 0;
  device::detail::store_release(mark.line, mark.count, device::detail::Scope::system);
}

}  // namespace

/// Each block fetches its items over the bus in one go, and then copies them.
extern "C" __global__ void __launch_bounds__(CopyList::threads, 5) weft_copy_list(CopyList list) {
  __shared__ Item items[copy_threads];
  // The last warp asks, while the first ones fetch.
  const bool stops = threadIdx.x == copy_threads - 1 && is_vetoed(list.mark);
  for (std::uint64_t first = std::uint64_t{blockIdx.x} * list.per_block; first < list.count;
       first += std::uint64_t{gridDim.x} * list.per_block) {
    const auto taken = static_cast<std::uint32_t>(min(list.count - first, std::uint64_t{list.per_block}));
    if (threadIdx.x < taken) items[threadIdx.x] = list.item(first + threadIdx.x);
    if (__syncthreads_or(stops) != 0) break;
    copy_items(taken, list.per_block, [&](std::uint32_t i) { return items[i]; });
    __syncthreads();
  }
  finish(list.mark);
}

/// While most of a block copies one batch, two warps find the next, which hides the reading of lists over the bus.
/// After its first two, a block takes the next batch that no other has, so that all end together.
/// A grid constant is read where it lies: otherwise each thread would copy the arguments to index into them.
extern "C" __global__ void __launch_bounds__(CopyPages::threads, 2)
    weft_copy_pages(const __grid_constant__ CopyPages pages) {
  __shared__ Batch batches[2];
  __shared__ std::uint32_t numbers[2];
  const bool is_finder = threadIdx.x >= copy_threads;
  if (threadIdx.x == 0) numbers[1] = gridDim.x + blockIdx.x;
  if (is_finder) find_batch(pages, blockIdx.x, batches[0]);
  if (__syncthreads_or(threadIdx.x == 0 && is_vetoed(pages.mark)) != 0) return finish(pages.mark);
  for (std::uint32_t now = 0; batches[now].count != 0; now ^= 1U) {
    if (is_finder) {
      std::uint32_t later = 0;
      if (threadIdx.x == copy_threads) later = 2 * gridDim.x + atomicAdd(&pages.mark.counts->taken_batches, 1);
      find_batch(pages, numbers[now ^ 1U], batches[now ^ 1U]);
      if (threadIdx.x == copy_threads) numbers[now] = later;
    } else {
      copy_batch(pages, batches[now]);
    }
    __syncthreads();
  }
  finish(pages.mark);
}

extern "C" __global__ void weft_drain(Drain drain) {
  device::detail::store_relaxed(drain.started, drain.launch);
  // With the worker's fence: either it sees that this kernel has started, or this sees what it has posted.
  __threadfence_system();
  while (!device::detail::try_drain(drain.inbox)) device::detail::pause(200);
}

extern "C" __global__ void weft_wait(Wait wait) {
  const device::Status status = device::wait(device::Thread{}, wait.counters, wait.index, wait.target, wait.limit_ns);
  if (wait.status != nullptr) *wait.status = status;
}

}  // namespace weft::detail::kernels
