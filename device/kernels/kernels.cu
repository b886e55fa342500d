// Weft's own kernels. They are compiled to a fat binary that the library embeds, so it needs no CUDA runtime.
#include <weft/device.hpp>

#include "device/kernels/page_loops.hpp"

namespace weft::detail::kernels {
namespace {

/// Each block fetches its items over the bus in one go, and then copies them: large ones together, small ones a warp
/// each.
template <class ItemAt>
WEFT_DEVICE void copy_items(std::uint64_t count, std::uint32_t per_block, ItemAt item_at) {
  constexpr std::uint32_t warp_size = 32, warps = copy_threads / warp_size;
  __shared__ Item items[copy_threads];
  const bool is_dealt = per_block >= warps;
  const std::uint32_t threads = is_dealt ? warp_size : copy_threads;
  for (std::uint64_t first = std::uint64_t{blockIdx.x} * per_block; first < count;
       first += std::uint64_t{gridDim.x} * per_block) {
    const auto taken = static_cast<std::uint32_t>(count - first < per_block ? count - first : per_block);
    if (threadIdx.x < taken) items[threadIdx.x] = item_at(first + threadIdx.x);
    __syncthreads();
    for (std::uint32_t i = is_dealt ? threadIdx.x / warp_size : 0; i < taken; i += is_dealt ? warps : 1) {
      device::detail::copy_bytes(items[i].to, items[i].from, static_cast<std::uint32_t>(items[i].size),
                                 threadIdx.x & (threads - 1), threads);
    }
    __syncthreads();
  }
}

/// Aligned pieces of up to a tile, as one run of vectors: no thread idles, however small they are.
WEFT_DEVICE void copy_aligned_pieces(const CopyPages& pages) {
  __shared__ uint4* targets[copy_threads];
  __shared__ const uint4* sources[copy_threads];
  const auto per_page = static_cast<std::uint32_t>(pages.piece_size / sizeof(uint4));
  for (std::uint64_t first = std::uint64_t{blockIdx.x} * pages.per_block; first < pages.tiles;
       first += std::uint64_t{gridDim.x} * pages.per_block) {
    const auto taken = static_cast<std::uint32_t>(min(pages.tiles - first, std::uint64_t{pages.per_block}));
    if (threadIdx.x < taken) {
      const auto piece = static_cast<std::uint32_t>(first + threadIdx.x);
      targets[threadIdx.x] = reinterpret_cast<uint4*>(pages.address(pages.to, piece));
      sources[threadIdx.x] = reinterpret_cast<const uint4*>(pages.address(pages.from, piece));
    }
    __syncthreads();
    for (std::uint32_t at = threadIdx.x; at < taken * per_page; at += 4 * copy_threads) {
      uint4 vectors[4];
#pragma unroll
      for (std::uint32_t i = 0, place = at; i < 4; ++i, place += copy_threads) {
        if (place < taken * per_page) vectors[i] = sources[place / per_page][place % per_page];
      }
#pragma unroll
      for (std::uint32_t i = 0, place = at; i < 4; ++i, place += copy_threads) {
        if (place < taken * per_page) targets[place / per_page][place % per_page] = vectors[i];
      }
    }
    __syncthreads();
  }
}

/// After a barrier of the block.
WEFT_DEVICE void finish(const Mark& mark) {
  if (threadIdx.x != 0) return;
  __threadfence();  // The last block sees the others' copies, and passes them on with its release.
  if (atomicInc(mark.finished_blocks, gridDim.x - 1) == gridDim.x - 1)
    device::detail::store_release(mark.line, mark.count, device::detail::Scope::system);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(copy_threads, 5) weft_copy_list(CopyList list) {
  copy_items(list.count, list.per_block, [&](std::uint64_t index) { return list.items[index]; });
  finish(list.mark);
}

// A grid constant is read where it lies. Otherwise each thread would copy the arguments to index into them.
extern "C" __global__ void __launch_bounds__(copy_threads, 5) weft_copy_pages(const __grid_constant__ CopyPages pages) {
  if (pages.is_aligned && pages.tiles_per_piece == 1) {
    copy_aligned_pieces(pages);
  } else {
    copy_items(pages.tiles, pages.per_block,
               [&](std::uint64_t index) { return pages.tile(static_cast<std::uint32_t>(index)); });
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
