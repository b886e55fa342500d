// The checked form of a put's or a read's elements, made on the caller's thread so that they may be freed at once.
// Neighbours that are contiguous on both sides are merged, and segments are grouped by key.
#pragma once

#include <weft/page_table.hpp>

#include "actors/rma/page_list.hpp"
#include "actors/transfer/arguments.hpp"
#include "actors/transfer/transfer.hpp"

namespace weft::detail {

class SegmentList {
 public:
  /// For a smaller buffer that names no region, looking for one would cost more than the peer's core could gain.
  static constexpr std::size_t worth_finding_region = 16 * kib;

  /// The segments behind one key.
  struct Group {
    Handle key;
    Location remote;
    bool is_grant;
    Location local;
    const RegionState* shared;
    std::size_t first;
    std::size_t count;
    std::uint64_t bytes;
  };

  SegmentList(Direction direction, Domain& domain, const ContextId& peer) noexcept
      : direction_(direction), domain_(&domain), peer_(peer) {}

  /// Call one of these, once. An error's message begins with the culprit: "element 1 asks for ...".
  Error assign(const ConstBuffer& local, const RemoteSlice& remote);
  Error assign(std::span<const Element> elements);
  Error assign(const Pages& local, const RemotePages& remote);
  Error assign(std::span<const PagePair> pairs);

  /// Replaces `assign` for one segment of host memory that has been checked.
  void assign_checked(const Segment& segment, RegionState* local, const Handle& key, Location remote, bool is_grant);

  /// Replaces `assign` for what kernels have posted: checked segments of host memory, in one run for each key.
  /// They take a route that cannot be held up by a kernel which waits for them.
  struct PostedRun {
    const RemoteState* remote;
    std::size_t first;
    std::uint64_t bytes;
  };
  void assign_posted(PoolVector<Segment> segments, std::span<const PostedRun> runs);

  [[nodiscard]] bool is_posted() const noexcept { return is_posted_; }
  [[nodiscard]] Direction direction() const noexcept { return direction_; }
  [[nodiscard]] std::span<const Group> groups() const noexcept { return groups_; }
  [[nodiscard]] std::size_t segment_count() const noexcept {
    return is_planned_ ? pages_->page_count() : segments_.size();
  }
  /// The total over all batches.
  [[nodiscard]] std::uint64_t bytes() const noexcept;
  [[nodiscard]] Transfer::Plan plan(const Group& group) const noexcept {
    return {direction_,
            group.key,
            std::span{segments_}.subspan(group.first, group.count),
            group.bytes,
            group.local,
            group.remote,
            group.shared,
            is_planned_ ? &pages_->plan() : nullptr,
            is_posted_,
            regions_.size() > 1,
            regions_};
  }

  /// Whether the list was made of pages, even if none were chosen.
  [[nodiscard]] bool is_of_pages() const noexcept { return pages_ != nullptr; }
  /// Whether the one group stands for all the pages, for a lane that follows their loops by itself.
  [[nodiscard]] bool is_planned() const noexcept { return is_planned_; }
  /// Whether there are pages beyond those in the present groups.
  [[nodiscard]] bool has_more() const noexcept { return pages_ && !is_planned_ && pages_->has_more_segments(); }
  /// Puts the next pages into the groups, in place of the present ones or of the plan.
  void next_batch();
  /// While the loop is hurried, batches are short.
  void set_hurried(bool is_hurried) noexcept { is_hurried_ = is_hurried; }
  /// A round trip passes between two batches, so on a long link they are long.
  void set_round_trip(std::uint64_t ns) noexcept {
    least_batch_ = static_cast<std::uint32_t>(std::min<std::uint64_t>(ns / 64, 1U << 20U));
  }

  /// Sorts a group that two cores will share. A core fetches ahead past the end of each segment, and would keep
  /// taking the neighbour's lines from the other. So a dense group is put roughly in the order of its destination.
  void bring_neighbours_together(const Group& group);
  /// Call it once no transfer needs the caller's memory.
  void release_regions() noexcept {
    regions_.clear();
    pages_ = nullptr;
  }

 private:
  Error check_and_add(const ConstBuffer& local, const RemoteSlice& remote);
  /// False, with nothing added, if the kinds of memory do not mix.
  bool add(const Segment& segment, RegionState* local, const RemoteState& remote);
  /// Adds the leading elements that are good and lie in the same two regions as the last one, and says how many.
  std::size_t add_alike(std::span<const Element> elements);
  bool begin_run(RegionState* local, const RemoteState& remote);
  [[nodiscard]] Error why_mixed(const RegionState* local, const RemoteState& remote) const;
  void finish_pages();
  Error finish_elements();
  void group_by_key();

  Direction direction_;
  Domain* domain_;
  ContextId peer_;
  PoolVector<Segment> segments_;
  PoolVector<Group> groups_;
  PoolVector<Ref<RegionState>> regions_;
  const RegionState* last_local_ = nullptr;
  const RemoteState* last_remote_ = nullptr;
  std::unique_ptr<PageList> pages_;
  bool is_planned_ = false;
  bool is_posted_ = false;
  bool is_hurried_ = false;
  std::uint32_t least_batch_ = 0;
};

}  // namespace weft::detail
