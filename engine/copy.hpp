// Copying for transfers that are too large for the cache.
#pragma once

#include <cstddef>
#include <cstring>

namespace weft::detail {

/// True if a transfer of `size` bytes, with its source and destination, would flush the last-level cache.
bool outgrows_cache(std::size_t size) noexcept;

/// `memcpy` with stores that bypass the cache, which saves reading the destination first.
/// Call `finish_streaming` before telling anyone that the bytes are there.
void copy_streaming(std::byte* to, const std::byte* from, std::size_t size) noexcept;
void finish_streaming() noexcept;

inline void copy_payload(std::byte* to, const std::byte* from, std::size_t size, bool is_streaming) noexcept {
  if (is_streaming) return copy_streaming(to, from, size);
  std::memcpy(to, from, size);
}

}  // namespace weft::detail
