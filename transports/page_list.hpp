// A paged transfer between GPUs, kept as its two index arrays, which a kernel reads where they lie.
// Making a segment of each page would take the processor longer than the GPU takes to move it.
#pragma once

#include "engine/gpu/gpus.hpp"

namespace weft::detail {

struct PageList {
  std::byte* local = nullptr;
  std::uint64_t local_stride = 0;
  std::uint64_t remote_offset = 0;
  std::uint64_t remote_stride = 0;
  std::uint64_t remote_end = 0;  ///< No page reaches beyond this offset.
  std::uint64_t page_size = 0;
  std::uint64_t count = 0;
  PinnedBlock indices;  ///< The local ones, and then the remote ones.

  [[nodiscard]] std::uint32_t* local_pages() const noexcept { return reinterpret_cast<std::uint32_t*>(indices.data()); }
  [[nodiscard]] std::uint32_t* remote_pages() const noexcept { return local_pages() + padded(count); }
  /// Both arrays start on a cache line.
  static constexpr std::uint64_t padded(std::uint64_t count) noexcept { return (count + 15) / 16 * 16; }
};

}  // namespace weft::detail
