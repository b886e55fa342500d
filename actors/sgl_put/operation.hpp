// A put or a read that cannot finish inside its call. What its future refers to is small, because it may pass between
// two cores. All that it takes to move a list and raise a signal is in its course.
#pragma once

#include <variant>

#include "actors/peer/tallied_operation.hpp"
#include "actors/sgl_put/scatter_gather.hpp"
#include "actors/transfer/segment_list.hpp"
#include "engine/support/copy.hpp"

namespace weft::detail {

inline const char* verb_for(Direction direction) { return direction == Direction::write ? "put to" : "read from"; }

constexpr OperationKind moving_kind(Direction direction) noexcept {
  return direction == Direction::write ? OperationKind::put : OperationKind::read;
}

class ScatterGather final : public TalliedOperation<void> {
 public:
  ScatterGather(const Move& move, SegmentList list, Clock::time_point called_at = Clock::now());
  /// For one whose data has moved inside its call.
  ScatterGather(const Move& move, Stopwatch watch, std::uint64_t size);
  /// For a small slice of host memory without a signal, which may well need no course.
  ScatterGather(Peer& peer, Direction direction, const LocalBytes& local, const RemoteState& remote,
                std::uint64_t offset)
      : TalliedOperation(peer, verb_for(direction), moving_kind(direction)),
        direction_(direction),
        is_grant_(remote.is_grant),
        remote_(remote.location),
        key_(remote.handle),
        offset_(offset) {
    size_ = local.size;
    if (direction == Direction::write && local.size <= sizeof(Carried)) {
      copy_payload(local_.emplace<Carried>().data(), local.data, local.size);
    } else {
      local_.emplace<InPlace>(InPlace{local.data, Ref{local.region}});
    }
  }

 private:
  class Course;
  struct EndCourse {
    void operator()(Course* course) const noexcept;
  };
  /// A copy spares the worker a look at the source, and at its region's count.
  using Carried = std::array<std::byte, 16>;
  struct InPlace {
    std::byte* data;
    Ref<RegionState> region;
  };

  void start() override;
  void stop(Errc reason) override;
  void finish_with(Error cause) noexcept override;
  void start_clock(Clock::time_point called_at) noexcept { elapsed_ = -called_at.time_since_epoch(); }
  /// The successful end of one that has a course.
  void finish_timed() noexcept {
    elapsed_ += Clock::now().time_since_epoch();
    finish_tallied();
  }
  [[nodiscard]] std::optional<Timing> timing() const noexcept override {
    return Timing{size_, std::chrono::duration<double>{elapsed_}.count()};
  }
  bool try_copy_now();
  void make_course();
  Segment segment() noexcept {
    const InPlace* in_place = std::get_if<InPlace>(&local_);
    return {in_place != nullptr ? in_place->data : std::get_if<Carried>(&local_)->data(), offset_, size_};
  }

  Direction direction_ = Direction::write;
  bool is_grant_ = false;
  Location remote_;
  std::unique_ptr<Course, EndCourse> course_;
  Clock::duration elapsed_{};  // The time of the call is subtracted first, and that of the completion added later.
  Handle key_;
  std::uint64_t offset_ = 0;
  std::variant<std::monostate, Carried, InPlace> local_;
};
static_assert(sizeof(ScatterGather) <= 3 * cache_line);

}  // namespace weft::detail
