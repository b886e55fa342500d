// Cuts a list of segments into consecutive ranges.
#pragma once

#include "transports/api/chunk.hpp"

namespace weft::detail {

class SegmentCursor {
 public:
  SegmentCursor() = default;
  /// No segment is empty, and together they hold `bytes`.
  SegmentCursor(std::span<const Segment> segments, std::uint64_t bytes) noexcept : at_(segments.data()), left_(bytes) {}

  [[nodiscard]] std::uint64_t left() const noexcept { return left_; }

  /// The next range of at most `max_segments` whose bytes, with `overhead` more for each segment, fit in `room`.
  SegmentRange take(std::uint64_t room, std::size_t max_segments, std::uint64_t overhead = 0) noexcept {
    SegmentRange range{at_, skip_, 0, 0};
    std::uint64_t skip = skip_;
    const Segment* at = at_;
    for (; range.bytes < left_ && range.count < max_segments && room > overhead; ++at, skip = 0) {
      const std::uint64_t rest = at->size - skip;
      room -= overhead;
      ++range.count;
      if (rest > room) {
        range.bytes += room;
        skip += room;
        break;
      }
      room -= rest;
      range.bytes += rest;
    }
    at_ = at;
    skip_ = skip;
    left_ -= range.bytes;
    return range;
  }

 private:
  const Segment* at_ = nullptr;
  std::uint64_t skip_ = 0;
  std::uint64_t left_ = 0;
};

}  // namespace weft::detail
