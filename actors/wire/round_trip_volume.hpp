// The most bytes that have lately arrived within one round trip. Twice that in flight fills a link, or else doubles
// what the next round trip brings. Unlike a rate, it does not depend on how arrivals bunch up.
#pragma once

#include <algorithm>
#include <cstdint>

namespace weft::detail {

class RoundTripVolume {
 public:
  void count(std::uint64_t bytes, std::uint64_t now_ns, std::uint64_t round_trip_ns) noexcept {
    if (now_ns - began_ns_ >= round_trip_ns) {
      began_ns_ = now_ns;
      present_ = 0;
      most_ -= most_ / 8;
    }
    present_ += bytes;
    most_ = std::max(most_, present_);
  }

  [[nodiscard]] std::uint64_t bytes() const noexcept { return most_; }

 private:
  std::uint64_t began_ns_ = 0;
  std::uint64_t present_ = 0;
  std::uint64_t most_ = 0;
};

}  // namespace weft::detail
