// The constants were measured on an H100.
#include "device/cuda/copies.hpp"

#include "device/cuda/pointers.hpp"

namespace weft::detail::cuda {
namespace {

using kernels::tile_size;

constexpr std::size_t few = 4;

std::uint64_t total_size(std::span<const GpuCopy> copies) noexcept {
  std::uint64_t bytes = 0;
  for (const GpuCopy& copy : copies) bytes += copy.size;
  return bytes;
}

std::uint64_t tiles_in(std::uint64_t size) noexcept { return (size + tile_size - 1) / tile_size; }

/// Copies of one size at even distances on both sides, as when each thread of a kernel writes a slot of its own.
struct Rows {
  GpuCopy first;
  std::uint64_t to_pitch;
  std::uint64_t from_pitch;
  std::size_t count;

  /// The longest that `copies` begin with.
  static Rows at(std::span<const GpuCopy> copies) noexcept {
    Rows rows{copies[0], copies[0].size, copies[0].size, 1};
    for (; rows.count < copies.size(); ++rows.count) {
      const GpuCopy& last = copies[rows.count - 1];
      const GpuCopy& next = copies[rows.count];
      const std::uint64_t to_step = address_of(next.to) - address_of(last.to);
      const std::uint64_t from_step = address_of(next.from) - address_of(last.from);
      const bool is_even = rows.count == 1
                               ? std::min(to_step, from_step) >= next.size && std::max(to_step, from_step) <= mib
                               : to_step == rows.to_pitch && from_step == rows.from_pitch;
      if (next.size != last.size || !is_even) break;
      rows.to_pitch = to_step;
      rows.from_pitch = from_step;
    }
    return rows;
  }
};

void upload(CUstream stream, const Rows& rows) {
  CUDA_MEMCPY2D copy{};  // NOLINT(bugprone-invalid-enum-default-initialization): both are set below.
  copy.srcMemoryType = CU_MEMORYTYPE_HOST;
  copy.srcHost = rows.first.from;
  copy.srcPitch = rows.from_pitch;
  copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
  copy.dstDevice = address_of(rows.first.to);
  copy.dstPitch = rows.to_pitch;
  copy.WidthInBytes = rows.first.size;
  copy.Height = rows.count;
  check(driver().cuMemcpy2DAsync(&copy, stream), "start a copy");
}

/// The driver writes a small upload into the compute engine's own command stream, and that engine serves one process
/// at a time: it costs 140 us if another process was last, and 2.2 ms if that has a kernel running. A copy of two rows
/// always goes to a copy engine, and takes 8 us.
void upload_in_two_rows(CUstream stream, const GpuCopy& copy) {
  const std::uint64_t half = copy.size / 2;
  upload(stream, {{copy.to, copy.from, half}, half, half, 2});
  if (copy.size % 2 != 0) upload(stream, {{copy.to + copy.size - 2, copy.from + copy.size - 2, 1}, 1, 1, 2});
}

}  // namespace

bool suits_driver(GpuMove move, std::span<const GpuCopy> copies, const Config& config) noexcept {
  // Within a GPU the driver copies with a kernel too, which knows no cap on its blocks.
  if (move == GpuMove::between_gpus) return copies.size() == 1 && copies[0].size >= mib && !config.copy_blocks;
  // Each call costs 3 us, in which the bus moves 150 KiB.
  return copies.size() <= few || total_size(copies) / copies.size() >= 256 * kib;
}

bool are_regular(std::span<const GpuCopy> copies) noexcept {
  constexpr unsigned most_calls = 256;
  for (unsigned calls = 0; !copies.empty() && calls < most_calls; ++calls)
    copies = copies.subspan(Rows::at(copies).count);
  return copies.empty();
}

void copy_by_driver(CUstream stream, GpuMove move, std::span<const GpuCopy> copies) {
  // A few copies may each lie in an allocation of its own.
  const bool joins_rows = move == GpuMove::to_gpu && copies.size() > few;
  while (!copies.empty()) {
    const Rows rows = Rows::at(joins_rows ? copies : copies.first(1));
    const auto& [to, from, size] = rows.first;
    if (rows.count > 1) {
      upload(stream, rows);
    } else if (move == GpuMove::to_gpu && size > 1 && size <= 64 * kib) {
      upload_in_two_rows(stream, rows.first);
    } else {
      check(driver().cuMemcpyAsync(address_of(to), address_of(from), size, stream), "start a copy");
    }
    copies = copies.subspan(rows.count);
  }
}

void copy_piecewise(CUstream stream, std::span<const GpuCopy> copies) {
  const auto room_at = [](const std::byte* place) -> std::uint64_t {
    const PointerFacts facts = PointerFacts::of(place);
    return facts.base + facts.size > address_of(place) ? facts.base + facts.size - address_of(place) : UINT64_MAX;
  };
  for (const auto& [to, from, size] : copies) {
    for (std::uint64_t done = 0, part = 0; done < size; done += part) {
      part = std::min({size - done, room_at(to + done), room_at(from + done)});
      check(driver().cuMemcpyAsync(address_of(to + done), address_of(from + done), part, stream), "start a copy");
    }
  }
}

Ticket copy_by_kernel(Device& device, Stream& stream, std::span<const GpuCopy> copies, GpuJob& job) {
  if (copies.size() == 1) {
    // A small copy ends soonest if each thread makes one load.
    const auto& [to, from, size] = copies[0];
    const std::uint32_t part = size <= 4 * mib ? 4 * kib : tile_size;
    const std::uint64_t parts = (size + part - 1) / part;
    const std::uint32_t part_size = parts <= stream.most_blocks ? part : tile_size;
    const kernels::CopyList whole{nullptr, {to, from, size}, (size + part_size - 1) / part_size, part_size, 1, {}};
    return device.launch_copy(stream, std::min(whole.count, stream.most_blocks), whole, job.permit);
  }
  std::uint64_t count = 0;
  for (const GpuCopy& copy : copies) count += tiles_in(copy.size);
  job.scratch = Gpus::get()->pin(device.ordinal(), count * sizeof(kernels::Item));
  auto* const items = reinterpret_cast<kernels::Item*>(job.scratch.data());
  kernels::Item* next = items;
  for (const auto& [to, from, size] : copies) {
    for (std::uint64_t at = 0; at < size; at += tile_size)
      *next++ = {to + at, from + at, std::min<std::uint64_t>(size - at, tile_size)};
  }
  // A block takes about a tile's worth in each round. But it reads its part of the list over the bus, which carries
  // about 100 M reads a second, so in a long list it takes more.
  constexpr std::uint64_t most_per_block = 64;
  const std::uint64_t enough_parts = std::min<std::uint64_t>(8192, 32 * stream.most_blocks);
  const auto per_block = static_cast<std::uint32_t>(std::clamp<std::uint64_t>(
      std::max(tile_size / (total_size(copies) / count), count / enough_parts), 1, most_per_block));
  const std::uint64_t blocks = std::min((count + per_block - 1) / per_block, stream.most_blocks);
  return device.launch_copy(stream, blocks, kernels::CopyList{items, {}, count, 0, per_block, {}}, job.permit);
}

}  // namespace weft::detail::cuda
