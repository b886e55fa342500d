// Draws a sweep as text: the size along the bottom, and a mark for each protocol.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace weft::apps::perf {

struct CurvePoint {
  std::uint64_t bytes;  ///< A power of two, and twice that of the point before.
  double value;
  std::string way;
};

enum class Scale : std::uint8_t { linear, logarithmic };

/// Plain ASCII, within 80 columns for up to 32 points.
std::string draw_curve(std::string_view title, Scale scale, std::span<const CurvePoint> points);

}  // namespace weft::apps::perf
