// Copying payloads, each size in the way that suits it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "engine/system.hpp"

namespace weft::detail {

/// True if a transfer of `size` bytes, with its source and destination, would flush the last-level cache.
bool outgrows_cache(std::size_t size) noexcept;

struct CopyStyle {
  /// The stores bypass the cache, which saves reading the destination first. Call `finish_streaming` before telling
  /// anyone that the bytes are there.
  bool is_streaming = false;
  /// The source lies in a ring that another core will write again: see `claim_line`.
  bool claims_source = false;
};
void finish_streaming() noexcept;
/// If not, `is_streaming` has no effect.
bool can_stream() noexcept;

/// For the reader of a ring: stores a byte that it owns unchanged, which takes the line out of the writer's cache.
/// A line that both cores keep is one that the writer cannot fetch ahead, and then each of its stores waits for the
/// other core in turn. Between two dies of an AMD EPYC, that makes a ring five to eight times slower.
inline void claim_line(const std::byte* byte) noexcept {
  auto* same = const_cast<volatile std::byte*>(byte);
  const std::byte value = *same;
  *same = value;
}
inline void claim_lines(std::span<const std::byte> bytes) noexcept {
  for (std::size_t at = 0; at < bytes.size(); at += cache_line) claim_line(&bytes[at]);
}

[[gnu::noinline]] void copy_long(std::byte* to, const std::byte* from, std::size_t size, CopyStyle style) noexcept;

inline constexpr std::size_t largest_small_copy = 48;

/// Makes no call. Takes null pointers with a size of zero.
[[gnu::always_inline]] inline void copy_small(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  const auto copy_ends = [&](std::size_t each) {
    std::memcpy(to, from, each);
    std::memcpy(to + size - each, from + size - each, each);
  };
  if (size >= 8 && size <= 16) [[likely]] {
    copy_ends(8);
  } else if (size > 16) {
    copy_ends(16);
    std::memcpy(to + size / 2 - 8, from + size / 2 - 8, 16);
  } else if (size >= 4) {
    copy_ends(4);
  } else if (size != 0) {
    copy_ends(1);
    to[size / 2] = from[size / 2];
  }
}

/// Takes null pointers with a size of zero.
[[gnu::always_inline]] inline void copy_payload(std::byte* to, const std::byte* from, std::size_t size,
                                                CopyStyle style = {}) noexcept {
  constexpr std::size_t word = 8;
  if (size >= word && size <= 2 * word) [[likely]] {  // The call to `memcpy` would cost more than the copy.
    std::memcpy(to, from, word);
    std::memcpy(to + size - word, from + size - word, word);
  } else if (size != 0) {
    copy_long(to, from, size, style);
  }
}

}  // namespace weft::detail
