// Copying payloads, each size in the way that suits it.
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

/// A vector loop. For a few kilobytes that pass between cores, it is twice as fast on Zen 3 as the string instruction
/// that `memcpy` picks.
void copy_medium(std::byte* to, const std::byte* from, std::size_t size) noexcept;

/// Takes null pointers with a size of zero.
inline void copy_payload(std::byte* to, const std::byte* from, std::size_t size, bool is_streaming = false) noexcept {
  constexpr std::size_t word = 8, least_medium = 2048, most_medium = 16384;
  if (size >= word && size <= 2 * word) {  // The call to `memcpy` would cost more than the copy.
    std::memcpy(to, from, word);
    std::memcpy(to + size - word, from + size - word, word);
  } else if (is_streaming) {
    copy_streaming(to, from, size);
  } else if (size >= least_medium && size <= most_medium) {
    copy_medium(to, from, size);
  } else if (size != 0) {
    std::memcpy(to, from, size);
  }
}

}  // namespace weft::detail
