// Where cost lines cross: for each range of sizes, the line that is lowest.
#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "transports/api/capabilities.hpp"

namespace weft::detail {

struct SizeRange {
  std::uint64_t from;  ///< It lasts until the next range begins.
  std::size_t line;
};

/// From `from` bytes upwards, for transfers of one segment. Among equals the earlier line wins.
inline std::vector<SizeRange> lowest_lines(std::span<const Cost> lines, std::uint64_t from = 0) {
  constexpr double largest = 1e18;
  std::vector<SizeRange> ranges;
  for (auto size = static_cast<double>(from); size < largest && !lines.empty();) {
    std::size_t best = 0;
    for (std::size_t line = 1; line < lines.size(); ++line) {
      if (lines[line].at(size) < lines[best].at(size)) best = line;
    }
    if (ranges.empty() || ranges.back().line != best) ranges.push_back({static_cast<std::uint64_t>(size), best});
    double next = largest;
    for (const Cost& other : lines) {
      const double gain_per_byte = lines[best].ns_per_byte - other.ns_per_byte;
      if (gain_per_byte <= 0) continue;
      const double crossing = std::floor((other.at(0) - lines[best].at(0)) / gain_per_byte) + 1;
      next = std::min(next, std::max({crossing, size + 1, std::nextafter(size, largest)}));
    }
    size = next;
  }
  return ranges;
}

}  // namespace weft::detail
