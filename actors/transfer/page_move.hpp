// The pages of one put or read. They go to a lane whole where a kernel can follow their loops. Otherwise they become
// segments, a batch at a time, so that millions of small pages take little memory and the first ones start at once.
#pragma once

#include <optional>

#include "transports/chunk.hpp"

namespace weft::detail {

class PageMove final : public Pooled {
 public:
  /// Checks a pair's indices, sizes and rights. An error's message is a sentence that names the culprit.
  Error add(const Pages& local, const RemotePages& remote, Direction direction, const ContextId& peer);

  [[nodiscard]] const PagePlan& plan() const noexcept { return plan_; }
  [[nodiscard]] std::uint64_t bytes() const noexcept { return bytes_; }
  /// Whether launching a kernel for each pair costs less than making the segments.
  [[nodiscard]] bool suits_kernel() const noexcept;
  /// How many segments there are at least, before neighbours are merged.
  [[nodiscard]] std::uint64_t page_count() const noexcept;

  [[nodiscard]] bool has_more_segments() const noexcept { return next_pair_ != plan_.size() || left_ != 0; }
  /// Calls `take(segment, local region, remote region)` for the next `count` segments, or all that are left.
  template <class Take>
  void next_segments(std::size_t count, Take take) {
    for (; count != 0 && has_more_segments(); --count) {
      if (left_ == 0) begin_pair();
      const GridPair& pair = plan_[next_pair_ - 1];
      const PageGrid::Place& mine = local_->page();
      const PageGrid::Place& theirs = remote_->page();
      const std::uint64_t size = std::min(mine.size, theirs.size);
      RegionState* region = RegionState::of(pair.local.regions[mine.region]);
      take(Segment{region->data() + mine.offset, theirs.offset, size}, region,
           *RemoteState::of(pair.remote.regions[theirs.region]));
      local_->advance(size);
      remote_->advance(size);
      left_ -= size;
    }
  }

 private:
  void begin_pair() noexcept;

  PagePlan plan_;  // No pair is empty.
  std::uint64_t bytes_ = 0;
  std::size_t next_pair_ = 0;
  std::uint64_t left_ = 0;  // Of the pair before that.
  std::optional<GridCursor> local_;
  std::optional<GridCursor> remote_;
};

}  // namespace weft::detail
