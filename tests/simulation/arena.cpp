// Handing out ranges, and looking at their bytes.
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
    Rng rng{0};
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(1 + rng.below(0xef));
    return bytes;
  }();
  return std::span{noise}.subspan(pattern * 97 % pattern_starts, size);
}

std::span<std::byte> ArenaRange::bytes() const { return {arena->memory_ + offset, size}; }

bool ArenaRange::holds(std::size_t pattern) const {
  return are_equal(bytes().data(), pattern_bytes(pattern, size).data(), size);
}

bool ArenaRange::is_blank() const {
  const std::byte* first = bytes().data();
  return size == 0 || (*first == blank && are_equal(first, first + 1, size - 1));
}

bool ArenaRange::holds_part_of(std::size_t pattern) const {
  const auto is_possible = [](std::byte seen, std::byte wanted) { return seen == blank || seen == wanted; };
  return holds(pattern) || is_blank() || std::ranges::equal(bytes(), pattern_bytes(pattern, size), is_possible);
}

std::uint64_t ArenaRange::word() const {
  std::uint64_t value = 0;
  std::memcpy(&value, bytes().data(), sizeof value);
  return value;
}

// Neighbours differ, and so do most sources from their destinations, so that copying one onto the other shows.
void ArenaRange::reuse() const { arena->fill(*this, static_cast<std::byte>(0xf1 + offset % 13)); }

void Arena::fill(const ArenaRange& range, std::byte value) {
  std::memset(memory_ + range.offset, static_cast<int>(value), range.size);
  if (range.size != 0) std::memset(&expected_[range.offset], static_cast<int>(value), range.size);
}

ArenaRange Arena::destination(std::size_t owner, std::size_t size, bool adjoins) {
  const ArenaRange gap{this, expected_.size(), adjoins ? 0 : 16 - expected_.size() % 8};
  const ArenaRange range{this, gap.offset + gap.size, size};
  simulator_.require(range.offset + size <= capacity, "the program needs a larger arena");
  expected_.resize(range.offset + size);
  fill(gap, gap_byte);
  fill(range, blank);
  owners_.emplace_back(expected_.size(), owner);
  return range;
}

ArenaRange Arena::source(std::size_t owner, std::size_t pattern, std::size_t size, bool adjoins) {
  const ArenaRange range = destination(owner, size, adjoins);
  for (std::byte* memory : {memory_, expected_.data()})
    detail::put_bytes(memory + range.offset, pattern_bytes(pattern, size));
  return range;
}

void Arena::check_at_end() const {
  if (are_equal(memory_, expected_.data(), expected_.size())) return;
  const auto offset =
      static_cast<std::size_t>(std::mismatch(expected_.begin(), expected_.end(), memory_).first - expected_.begin());
  const auto owner = std::ranges::find_if(owners_, [&](const auto& range) { return offset < range.first; });
  simulator_.fail("a byte in or just before a buffer of #", owner->second, " was written when Weft had no right to");
}

}  // namespace weft::simulation
