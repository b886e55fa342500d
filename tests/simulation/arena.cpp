// Handing out plots, and looking at their bytes.
#include "simulation/arena.hpp"

#include "engine/support/containers.hpp"

namespace weft::simulation {
namespace {

constexpr std::byte blank{0};
constexpr std::byte gap_byte{0xf0};
constexpr std::size_t pattern_starts = 4093;

bool are_equal(const std::byte* left, const std::byte* right, std::size_t size) {
  return size == 0 || std::memcmp(left, right, size) == 0;
}

}  // namespace

std::span<const std::byte> pattern_bytes(std::size_t pattern, std::size_t size) {
  static const std::vector<std::byte> noise = [] {
    std::vector<std::byte> bytes(2 * pattern_starts);
    Dice dice{0};
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(1 + dice.below(0xef));
    return bytes;
  }();
  return std::span{noise}.subspan(pattern * 97 % pattern_starts, size);
}

std::span<std::byte> Plot::bytes() const { return {arena->memory_ + offset, size}; }

bool Plot::holds(std::size_t pattern) const {
  return are_equal(bytes().data(), pattern_bytes(pattern, size).data(), size);
}

bool Plot::is_blank() const {
  const std::byte* first = bytes().data();
  return size == 0 || (*first == blank && are_equal(first, first + 1, size - 1));
}

bool Plot::holds_part_of(std::size_t pattern) const {
  const auto is_possible = [](std::byte seen, std::byte wanted) { return seen == blank || seen == wanted; };
  return holds(pattern) || is_blank() || std::ranges::equal(bytes(), pattern_bytes(pattern, size), is_possible);
}

std::uint64_t Plot::word() const {
  std::uint64_t value = 0;
  std::memcpy(&value, bytes().data(), sizeof value);
  return value;
}

// Neighbours differ, and so do most sources from their destinations, so that copying one onto the other shows.
void Plot::reuse() const { arena->fill(*this, static_cast<std::byte>(0xf1 + offset % 13)); }

void Arena::fill(const Plot& plot, std::byte value) {
  std::memset(memory_ + plot.offset, static_cast<int>(value), plot.size);
  if (plot.size != 0) std::memset(&expected_[plot.offset], static_cast<int>(value), plot.size);
}

Plot Arena::destination(std::size_t owner, std::size_t size, bool adjoins) {
  const Plot gap{this, expected_.size(), adjoins ? 0 : 16 - expected_.size() % 8};
  const Plot plot{this, gap.offset + gap.size, size};
  stage_.require(plot.offset + size <= capacity, "the program needs a larger arena");
  expected_.resize(plot.offset + size);
  fill(gap, gap_byte);
  fill(plot, blank);
  owners_.emplace_back(expected_.size(), owner);
  return plot;
}

Plot Arena::source(std::size_t owner, std::size_t pattern, std::size_t size, bool adjoins) {
  const Plot plot = destination(owner, size, adjoins);
  for (std::byte* memory : {memory_, expected_.data()})
    detail::put_bytes(memory + plot.offset, pattern_bytes(pattern, size));
  return plot;
}

void Arena::check_at_end() const {
  if (are_equal(memory_, expected_.data(), expected_.size())) return;
  const auto offset =
      static_cast<std::size_t>(std::mismatch(expected_.begin(), expected_.end(), memory_).first - expected_.begin());
  const auto owner = std::ranges::find_if(owners_, [&](const auto& plot) { return offset < plot.first; });
  stage_.fail("a byte in or just before a buffer of #", owner->second, " was written when Weft had no right to");
}

}  // namespace weft::simulation
