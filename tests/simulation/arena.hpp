// One worker's memory, and what each of its bytes may hold. Every operation gets bytes of its own.
//
// A source holds a pattern, and a destination starts blank. As soon as a promise says that Weft is done with either, it
// is overwritten, as an application would reuse it. A late read then carries bytes that belong nowhere, and a late or
// stray write leaves a mark that the last look finds.
#pragma once

#include <span>
#include <vector>

#include "simulation/simulator.hpp"

namespace weft::simulation {

class Arena;

struct ArenaRange {
  [[nodiscard]] std::span<std::byte> bytes() const;
  [[nodiscard]] bool holds(std::size_t pattern) const;
  [[nodiscard]] bool is_blank() const;
  /// Whether each byte is either blank or the pattern's.
  [[nodiscard]] bool holds_part_of(std::size_t pattern) const;
  [[nodiscard]] std::uint64_t word() const;
  /// Overwrites it, for good.
  void reuse() const;

  Arena* arena = nullptr;
  std::size_t offset = 0;
  std::size_t size = 0;
};

/// No byte of a pattern is blank, or like one that was reused.
std::span<const std::byte> pattern_bytes(std::size_t pattern, std::size_t size);

class Arena {
 public:
  static constexpr std::size_t capacity = std::size_t{1} << 20U;

  Arena(Simulator& simulator, std::byte* memory) noexcept : simulator_(simulator), memory_(memory) {}

  /// `owner` is the number of the call. Unless it `adjoins` the last range, it is aligned and follows a gap.
  ArenaRange destination(std::size_t owner, std::size_t size, bool adjoins = false);
  ArenaRange source(std::size_t owner, std::size_t pattern, std::size_t size, bool adjoins = false);
  /// Once every destination has been reused: nothing else has changed.
  void check_at_end() const;

 private:
  friend ArenaRange;
  void fill(const ArenaRange& range, std::byte value);

  Simulator& simulator_;
  std::byte* memory_;
  std::vector<std::byte> expected_;
  std::vector<std::pair<std::size_t, std::size_t>> owners_;  // Where a range ends, and its owner.
};

}  // namespace weft::simulation
