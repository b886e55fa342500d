// Copying payloads, each size in the way that suits it.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "engine/support/system.hpp"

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
/// A line that is only partly streamed goes to memory in several slow steps, so a short piece must be whole lines.
inline bool suits_streaming(const std::byte* to, std::size_t size) noexcept {
  return size >= kib || (size >= 2 * cache_line && (reinterpret_cast<std::uintptr_t>(to) | size) % cache_line == 0);
}
/// The string instruction, which `memcpy` picks from 2 KiB on, is slow to start, and on some processors it has less
/// than half its speed unless both sides are aligned alike.
inline bool suits_string_copy(const std::byte* to, const std::byte* from, std::size_t size) noexcept {
  return size > 16 * kib &&
         (reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from)) % cache_line == 0;
}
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

/// Copies a list of pieces, in their order, by the time that `finish` returns. Where they are cold and scattered, the
/// processor would wait for the start of each. So each copy is held back while the next few pieces are fetched.
template <class CopyPiece>
class BasicListCopier {
 public:
  enum class Cold : std::uint8_t { none, source, destination, both };

  /// `ends` are those that are cold if the transfer `is_large`, and so outgrows the cache.
  BasicListCopier(CopyStyle style, bool is_large, Cold ends, CopyPiece copy_piece = {}) noexcept
      : style_(style), cold_(is_large ? ends : Cold::none), copy_piece_(copy_piece) {}

  /// Makes the copies that are still held back.
  void finish() noexcept {
    for (std::size_t left = std::min(count_, depth); left != 0; --left) copy_now(held_[(count_ - left) % depth]);
    count_ = 0;
  }

  [[gnu::always_inline]] void copy(std::byte* to, const std::byte* from, std::size_t size) noexcept {
    if (cold_ == Cold::none) return copy_piece_(to, from, size, style_);
    // Beyond this, the processor's own prefetcher has found the pattern.
    const std::size_t start = std::min(size, 2 * kib);
    for (std::size_t at = 0; cold_ != Cold::destination && at < start; at += cache_line) __builtin_prefetch(from + at);
    if (cold_ != Cold::source && !(style_.is_streaming && suits_streaming(to, size))) prefetch_to_write({to, start});
    Piece& place = held_[count_ % depth];
    if (count_++ >= depth) copy_now(place);
    place = {to, from, size};
  }

 private:
  static constexpr std::size_t depth = 4;
  struct Piece {
    std::byte* to;
    const std::byte* from;
    std::size_t size;
  };
  void copy_now(const Piece& piece) const noexcept { copy_piece_(piece.to, piece.from, piece.size, style_); }

  CopyStyle style_;
  Cold cold_;
  CopyPiece copy_piece_;
  std::size_t count_ = 0;
  std::array<Piece, depth> held_{};
};

struct PlainCopy {
  [[gnu::always_inline]] void operator()(std::byte* to, const std::byte* from, std::size_t size,
                                         CopyStyle style) const noexcept {
    copy_payload(to, from, size, style);
  }
};
using ListCopier = BasicListCopier<PlainCopy>;

}  // namespace weft::detail
