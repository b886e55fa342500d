// The kinds of work, and the pieces of memory that a run of one moves.
#pragma once

#include <array>
#include <cstdint>
#include <random>
#include <span>
#include <string_view>
#include <vector>

#include "support/copies.hpp"

namespace weft::bench {

/// The near side starts the work and holds the clock.
enum class Side : std::uint8_t { near, far };

enum class Shape : std::uint8_t { exchange, stream, reads, pages };

struct Work {
  std::string_view name;
  std::string_view title;
  Shape shape;
  /// Of an exchange, the request and the reply. Otherwise sizes lie between the two, evenly in their logarithm.
  std::size_t least, most;

  [[nodiscard]] bool has_messages() const { return shape == Shape::exchange || shape == Shape::stream; }
  [[nodiscard]] Side source_of(std::size_t piece) const {
    return shape == Shape::reads || (shape == Shape::exchange && piece % 2 == 1) ? Side::far : Side::near;
  }
};

inline constexpr std::array works{
    Work{"request", "request of 100 B, reply of 200 B", Shape::exchange, 100, 200},
    Work{"reply4k", "the same, reply of 4 KiB", Shape::exchange, 100, 4 * KiB},
    Work{"stream1k", "stream of 1 KiB messages", Shape::stream, KiB, KiB},
    Work{"stream128k", "stream of 128 KiB messages", Shape::stream, 128 * KiB, 128 * KiB},
    Work{"mixed", "stream of mixed sizes", Shape::stream, 64, MiB},
    Work{"reads", "reads of 128 KiB", Shape::reads, 128 * KiB, 128 * KiB},
    Work{"pages", "scattered pages of 32 KiB", Shape::pages, 32 * KiB, 32 * KiB},
};

/// Offsets in the pools of the two sides. Sources lie in a pool's first half, and targets in its second.
struct Piece {
  std::uint32_t from, to, size;
};
using Pieces = std::span<const Piece>;

/// Goes round the pools, so that a run gets the memory that was used longest ago. Each side has one, and they agree.
class Walk {
 public:
  Walk(std::size_t pool_size, std::uint64_t seed);

  /// The next `count` pieces, or as many as do not overlap. Their number is even.
  std::vector<Piece> draw(const Work& work, std::size_t count);

 private:
  std::size_t half_;
  std::uint64_t seed_;
  std::mt19937_64 random_;
  std::size_t from_ = 0, to_ = 0;
};

}  // namespace weft::bench
