// The arguments of the kernel that copies pages, and how it finds each piece's place from nested loops.
// The processor gives it one address for each tensor and one list for each dimension, however many pages they make.
#pragma once

#include "device/kernels/arguments.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): kernels cannot call the members of `std::array`.
namespace weft::detail::kernels {

/// A list of 32-bit words, which lies in memory that the GPU can read or else in the arguments.
struct WordList {
  const std::uint32_t* words;  ///< Null if it lies in the arguments.
  std::uint32_t first;         ///< Its place there.
};

struct PageLoop {
  enum class Kind : std::uint8_t { even, listed, picks_start };

  WordList indices;  ///< If it is listed.
  std::uint64_t stride;
  std::uint32_t count;
  Kind kind;
};

/// Where the pieces of one side lie.
struct PageLoops {
  static constexpr std::uint32_t most = 9;  ///< One for each dimension, and one through the pieces of a page.

  WordList starts;  ///< Addresses, of two words each.
  std::uint32_t count;
  PageLoop loops[most];  ///< Innermost first.
};

/// Piece n of `from` goes to piece n of `to`.
struct CopyPages {
  static constexpr const char* name = "weft_copy_pages";
  static constexpr std::uint32_t threads = copy_threads + 64;
  static constexpr std::uint32_t most_per_block = 64;
  /// What is left of the 4 KiB that a kernel's arguments may take. Other lists lie in pinned memory.
  static constexpr std::uint32_t room_for_words = 832;

  PageLoops to;
  PageLoops from;
  std::uint64_t piece_size;
  std::uint32_t tiles_per_piece;
  std::uint32_t tiles;
  std::uint32_t per_block;
  bool is_aligned;  ///< Every address and the size are multiples of 16.
  Mark mark;
  std::uint32_t words[room_for_words];

  [[nodiscard]] WEFT_DEVICE std::uint32_t word(const WordList& list, std::uint32_t index) const {
    return list.words != nullptr ? list.words[index] : words[list.first + index];
  }

  /// Where a tile begins in its piece.
  [[nodiscard]] WEFT_DEVICE std::uint64_t offset_of(std::uint32_t tile) const {
    return std::uint64_t{tile % tiles_per_piece} * tile_size;
  }
  [[nodiscard]] WEFT_DEVICE std::uint64_t size_of(std::uint32_t tile) const {
    return piece_size - offset_of(tile) < tile_size ? piece_size - offset_of(tile) : tile_size;
  }

  [[nodiscard]] WEFT_DEVICE std::uint64_t address(const PageLoops& side, std::uint32_t tile) const {
    std::uint32_t piece = tile / tiles_per_piece;
    std::uint64_t offset = offset_of(tile);
    std::uint32_t start = 0;
    for (std::uint32_t depth = 0; depth < side.count; ++depth) {
      const PageLoop& loop = side.loops[depth];
      const std::uint32_t step = piece % loop.count;
      piece /= loop.count;
      if (loop.kind == PageLoop::Kind::picks_start) start = step;
      offset += (loop.kind == PageLoop::Kind::listed ? word(loop.indices, step) : step) * loop.stride;
    }
    return (word(side.starts, 2 * start) | std::uint64_t{word(side.starts, 2 * start + 1)} << 32U) + offset;
  }
};
static_assert(sizeof(CopyPages) <= 4096);

}  // namespace weft::detail::kernels
// NOLINTEND(modernize-avoid-c-arrays)
