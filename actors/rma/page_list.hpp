// The pages of one put or read. They go to a lane whole where a kernel can follow their loops. Otherwise they become
// segments, a batch at a time, so that millions of small pages take little memory and the first ones start at once.
#pragma once

#include <optional>

#include "transports/api/chunk.hpp"

namespace weft::detail {

class PageList final : public Pooled {
 public:
  /// Checks a pair's indices, sizes and rights. An error's message is a sentence that names the culprit.
  Error add(const Pages& local, const RemotePages& remote, Direction direction, const ContextId& peer);

  [[nodiscard]] const PagePlan& plan() const noexcept { return plan_; }
  [[nodiscard]] std::uint64_t bytes() const noexcept { return bytes_; }
  /// Whether launching a kernel for each pair costs less than making the segments.
  [[nodiscard]] bool suits_kernel() const noexcept;
  /// The number of pages, counting for each pair the side that has more.
  [[nodiscard]] std::uint64_t page_count() const noexcept;
  /// A segment ends where a page of either side does.
  [[nodiscard]] std::uint64_t most_segments() const noexcept;

  [[nodiscard]] bool has_more_segments() const noexcept { return next_pair_ != plan_.size() || left_ != 0; }
  /// Segments that lie in one local and one remote region.
  struct Run {
    RegionState* local;
    const RemoteState* remote;
    std::size_t count;
    std::uint64_t bytes;
  };
  /// Writes the next segments into `room`, until that is full or a region changes. Neighbours are merged.
  Run next_segments(std::span<Segment> room) noexcept;

 private:
  PagePlan plan_;  // No pair is empty.
  std::uint64_t bytes_ = 0;
  std::size_t next_pair_ = 0;
  std::uint64_t left_ = 0;  // Bytes of the pair before `next_pair_` that are not yet in segments.
  std::optional<GridCursor> local_;
  std::optional<GridCursor> remote_;
};

}  // namespace weft::detail
