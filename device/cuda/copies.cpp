// The constants were measured on an H100.
#include "device/cuda/copies.hpp"

namespace weft::detail::cuda {
namespace {

using kernels::tile_size;

std::uint64_t total_size(std::span<const GpuCopy> copies) noexcept {
  std::uint64_t bytes = 0;
  for (const GpuCopy& copy : copies) bytes += copy.size;
  return bytes;
}

std::uint64_t tiles_in(std::uint64_t size) noexcept { return (size + tile_size - 1) / tile_size; }

struct Shape {
  std::uint32_t per_block;
  std::uint64_t blocks;
};

/// A block takes about a tile's worth, and there are as many blocks as that needs: the GPU balances them best.
Shape shape_for(std::uint64_t items, std::uint64_t bytes, const Config& config) noexcept {
  const auto per_block =
      static_cast<std::uint32_t>(std::clamp<std::uint64_t>(tile_size / (bytes / items), 1, kernels::copy_threads / 4));
  return {per_block,
          std::min<std::uint64_t>((items + per_block - 1) / per_block, config.copy_blocks.value_or(INT32_MAX))};
}

/// The driver writes a small upload into the compute engine's own command stream, and that engine serves one process
/// at a time: it costs 140 us if another process was last, and 2.2 ms if that has a kernel running. A copy of two rows
/// always goes to a copy engine, and takes 8 us.
void upload_in_two_rows(CUstream stream, std::byte* to, const std::byte* from, std::uint64_t even_size) {
  CUDA_MEMCPY2D rows{};
  rows.srcMemoryType = CU_MEMORYTYPE_HOST;
  rows.srcHost = from;
  rows.dstMemoryType = CU_MEMORYTYPE_DEVICE;
  rows.dstDevice = address_of(to);
  rows.srcPitch = rows.dstPitch = rows.WidthInBytes = even_size / 2;
  rows.Height = 2;
  check(driver().cuMemcpy2DAsync(&rows, stream), "start a copy");
}

}  // namespace

bool suits_driver(GpuMove move, std::span<const GpuCopy> copies, const Config& config) noexcept {
  // Within a GPU the driver copies with a kernel too, which knows no cap.
  if (move == GpuMove::between_gpus) return copies.size() == 1 && copies[0].size >= mib && !config.copy_blocks;
  // Each call costs 3 us, in which the bus moves 150 KiB.
  return copies.size() <= 4 || total_size(copies) / copies.size() >= 256 * kib;
}

void copy_by_driver(CUstream stream, GpuMove move, std::span<const GpuCopy> copies) {
  for (const auto& [to, from, size] : copies) {
    if (move != GpuMove::to_gpu || size == 1 || size > 64 * kib) {
      check(driver().cuMemcpyAsync(address_of(to), address_of(from), size, stream), "start a copy");
      continue;
    }
    upload_in_two_rows(stream, to, from, size - size % 2);
    if (size % 2 != 0) upload_in_two_rows(stream, to + size - 2, from + size - 2, 2);
  }
}

void copy_by_kernel(Device& device, CUstream stream, std::span<const GpuCopy> copies, const Config& config,
                    PinnedBlock& scratch) {
  std::uint64_t count = 0;
  for (const GpuCopy& copy : copies) count += tiles_in(copy.size);
  scratch = Gpus::get()->pin(device.ordinal(), count * sizeof(kernels::Item));
  auto* const items = reinterpret_cast<kernels::Item*>(scratch.data());
  kernels::Item* next = items;
  for (const auto& [to, from, size] : copies) {
    for (std::uint64_t at = 0; at < size; at += tile_size)
      *next++ = {to + at, from + at, std::min<std::uint64_t>(size - at, tile_size)};
  }
  const Shape shape = shape_for(count, total_size(copies), config);
  device.launch(stream, shape.blocks, kernels::copy_threads, kernels::CopyList{items, count, shape.per_block});
}

void copy_by_kernel(Device& device, CUstream stream, Direction direction, const PageList& pages, std::byte* remote,
                    const Config& config) {
  const std::uint64_t tiles = tiles_in(pages.page_size);
  const Shape shape = shape_for(pages.count * tiles, pages.count * pages.page_size, config);
  std::byte* const theirs = remote + pages.remote_offset;
  const bool is_write = direction == Direction::write;
  device.launch(stream, shape.blocks, kernels::copy_threads,
                kernels::CopyPages{.to = is_write ? theirs : pages.local,
                                   .from = is_write ? pages.local : theirs,
                                   .to_pages = is_write ? pages.remote_pages() : pages.local_pages(),
                                   .from_pages = is_write ? pages.local_pages() : pages.remote_pages(),
                                   .to_stride = is_write ? pages.remote_stride : pages.local_stride,
                                   .from_stride = is_write ? pages.local_stride : pages.remote_stride,
                                   .page_size = pages.page_size,
                                   .count = pages.count,
                                   .tiles_per_page = static_cast<std::uint32_t>(tiles),
                                   .per_block = shape.per_block});
}

}  // namespace weft::detail::cuda
