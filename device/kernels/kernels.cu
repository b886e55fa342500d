// Weft's own kernels. They are compiled to a fat binary that the library embeds, so it needs no CUDA runtime.
#include <weft/device.hpp>

#include "device/kernels/arguments.hpp"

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

/// Aligned pages of one size, as one run of vectors: no thread idles, however small they are.
WEFT_DEVICE void copy_aligned_pages(const CopyPages& pages) {
  __shared__ uint4* targets[copy_threads];
  __shared__ const uint4* sources[copy_threads];
  const auto per_page = static_cast<std::uint32_t>(pages.page_size / sizeof(uint4));
  for (std::uint64_t first = std::uint64_t{blockIdx.x} * pages.per_block; first < pages.count;
       first += std::uint64_t{gridDim.x} * pages.per_block) {
    const auto taken = static_cast<std::uint32_t>(min(pages.count - first, std::uint64_t{pages.per_block}));
    if (threadIdx.x < taken) {
      const std::uint64_t to = pages.to_pages[first + threadIdx.x], from = pages.from_pages[first + threadIdx.x];
      targets[threadIdx.x] = reinterpret_cast<uint4*>(pages.to + to * pages.to_stride);
      sources[threadIdx.x] = reinterpret_cast<const uint4*>(pages.from + from * pages.from_stride);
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

extern "C" __global__ void __launch_bounds__(copy_threads, 5) weft_copy_pages(CopyPages pages) {
  const std::uint64_t bits = reinterpret_cast<std::uintptr_t>(pages.to) | reinterpret_cast<std::uintptr_t>(pages.from) |
                             pages.to_stride | pages.from_stride | pages.page_size;
  if (bits % sizeof(uint4) == 0 && pages.tiles_per_page == 1) {
    copy_aligned_pages(pages);
    return finish(pages.mark);
  }
  copy_items(pages.count * pages.tiles_per_page, pages.per_block, [&](std::uint64_t index) {
    const std::uint64_t page = pages.tiles_per_page == 1 ? index : index / pages.tiles_per_page;
    const std::uint64_t offset = (index - page * pages.tiles_per_page) * tile_size;
    return Item{pages.to + pages.to_pages[page] * pages.to_stride + offset,
                pages.from + pages.from_pages[page] * pages.from_stride + offset,
                pages.page_size - offset < tile_size ? pages.page_size - offset : tile_size};
  });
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
