// A set of bytes, as sorted ranges: the scattered pages that a grant opens.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace weft::detail {

class ByteRanges {
 public:
  struct Range {
    std::uint64_t begin;
    std::uint64_t end;
  };

  /// They may come in any order, touch and overlap.
  explicit ByteRanges(std::vector<Range> ranges) {
    std::ranges::sort(ranges, {}, &Range::begin);
    for (const Range& range : ranges) {
      if (!ranges_.empty() && range.begin <= ranges_.back().end) {
        ranges_.back().end = std::max(ranges_.back().end, range.end);
      } else {
        ranges_.push_back(range);
      }
    }
  }

  /// `offset + size` does not wrap.
  [[nodiscard]] bool covers(std::uint64_t offset, std::uint64_t size) const noexcept {
    const auto range = std::ranges::lower_bound(ranges_, offset + size, {}, &Range::end);
    return range != ranges_.end() && range->begin <= offset;
  }

 private:
  std::vector<Range> ranges_;
};

}  // namespace weft::detail
