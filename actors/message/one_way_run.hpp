// Tells small messages that somebody waits for from those in a stream of mixed sizes, which is best served by large
// steps. In a stream many follow each other closely, with no message coming the other way.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace weft::detail {

class OneWayRun {
 public:
  /// For each small message of one direction. `opposite` counts all messages of the other. A run shows only later that
  /// it is a stream, so its first message is judged by the run before. A long stream outlasts a stall soon after that.
  bool is_urgent(std::uint64_t opposite, std::uint64_t now_ns) noexcept {
    const bool is_answered = std::exchange(opposite_, opposite) != opposite;
    const bool is_late = now_ns - std::exchange(last_ns_, now_ns) > longest_gap_ns;
    if (is_answered || is_late) return std::exchange(length_, 1 + length_ / 16) < least_stream;
    length_ = std::min(length_ + 1, longest_counted);
    return false;
  }

 private:
  static constexpr std::uint64_t longest_gap_ns = 2'000'000, least_stream = 8, longest_counted = 1024;

  std::uint64_t opposite_ = 0;
  std::uint64_t last_ns_ = 0;
  std::uint64_t length_ = 0;
};

}  // namespace weft::detail
