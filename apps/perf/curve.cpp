// Laying the points out on a grid of characters.
#include "perf/curve.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>

namespace weft::apps::perf {
namespace {

constexpr int curve_rows = 17;
constexpr int rows_between_labels = 4;
constexpr std::size_t curve_columns = 64;
constexpr int axis_label_width = 10;
constexpr std::string_view curve_marks = "*o#x@%&=";

std::string short_size(std::uint64_t bytes) {
  constexpr std::string_view units = "kMGT";
  std::size_t steps = 0;
  for (; bytes != 0 && bytes % 1024 == 0 && steps < units.size(); ++steps) bytes /= 1024;
  return std::to_string(bytes) + (steps == 0 ? "" : std::string{units[steps - 1]});
}

/// Maps values to rows, the lowest being 0. A linear axis starts at zero, and a logarithmic one at the least value.
class ValueAxis {
 public:
  ValueAxis(Scale scale, std::span<const CurvePoint> points) {
    for (const CurvePoint& point : points) {
      if (point.value > 0 && (low_ == 0 || point.value < low_)) low_ = point.value;
      high_ = std::max(high_, point.value);
    }
    is_logarithmic_ = scale == Scale::logarithmic && high_ > low_;
    if (high_ == 0) high_ = 1;
  }

  [[nodiscard]] double row_of(double value) const {
    const double share =
        is_logarithmic_ ? std::log(std::max(value, low_) / low_) / std::log(high_ / low_) : value / high_;
    return share * (curve_rows - 1);
  }

  /// To three digits or so.
  [[nodiscard]] std::string label(int row) const {
    const double share = static_cast<double>(row) / (curve_rows - 1);
    const double value = is_logarithmic_ ? low_ * std::pow(high_ / low_, share) : high_ * share;
    const int places = value > 0 ? std::clamp(2 - static_cast<int>(std::floor(std::log10(value))), 0, 6) : 0;
    std::ostringstream text;
    text << std::fixed << std::setprecision(places) << value;
    return text.str();
  }

  [[nodiscard]] bool is_logarithmic() const { return is_logarithmic_; }

 private:
  double low_ = 0;
  double high_ = 0;
  bool is_logarithmic_ = false;
};

}  // namespace

std::string draw_curve(std::string_view title, Scale scale, std::span<const CurvePoint> points) {
  if (points.empty()) return {};
  const ValueAxis axis{scale, points};
  const std::size_t step = std::clamp<std::size_t>(curve_columns / points.size(), 2, 6);
  std::vector<std::string> grid(curve_rows);
  const auto plot = [&](std::size_t column, double row, char mark) {
    std::string& line = grid[static_cast<std::size_t>(std::lround(row))];
    line.resize(column, ' ');
    line += mark;
  };

  std::vector<std::string_view> ways;
  std::string legend;
  std::string ticks((points.size() - 1) * step + 2, '-');
  std::string sizes;
  for (std::size_t index = 0; index < points.size(); ++index) {
    const CurvePoint& point = points[index];
    const auto way = static_cast<std::size_t>(std::ranges::find(ways, point.way) - ways.begin());
    const char mark = curve_marks[way % curve_marks.size()];
    if (way == ways.size()) {
      ways.emplace_back(point.way);
      legend +=
          std::string(axis_label_width + 3, ' ') + mark + ' ' + point.way + ", from " + short_size(point.bytes) + '\n';
    }
    const std::size_t column = 1 + index * step;
    const double row = axis.row_of(point.value);
    for (std::size_t back = step - 1; index > 0 && back > 0; --back) {
      const double share = static_cast<double>(back) / static_cast<double>(step);
      plot(column - back, std::lerp(row, axis.row_of(points[index - 1].value), share), '.');
    }
    plot(column, row, mark);
    if (index % (step < 5 ? 5 : 1) == 0) {  // Five doublings apart, so that 1k and 1M are among them.
      ticks[column] = '+';
      sizes.resize(column, ' ');
      sizes += short_size(point.bytes);
    }
  }

  std::ostringstream text;
  text << title << (axis.is_logarithmic() ? ", logarithmic\n" : "\n");
  for (int row = curve_rows - 1; row >= 0; --row) {
    text << std::setw(axis_label_width) << (row % rows_between_labels == 0 ? axis.label(row) : "") << " |"
         << grid[static_cast<std::size_t>(row)] << '\n';
  }
  text << std::setw(axis_label_width) << "" << " +" << ticks << '\n';
  text << std::setw(axis_label_width) << "bytes" << "  " << sizes << '\n' << legend;
  return text.str();
}

}  // namespace weft::apps::perf
