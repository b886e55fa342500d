// A put or a read that cannot finish inside its call. What its future refers to is small, because it may pass between
// two cores. All that it takes to move a list and raise a signal is in its transfer.
#pragma once

#include <variant>

#include "actors/rma/put_read.hpp"
#include "actors/rma/segment_list.hpp"
#include "actors/transfer/metered_operation.hpp"
#include "engine/support/copy.hpp"

namespace weft::detail {

inline const char* verb_for(Direction direction) { return direction == Direction::write ? "put to" : "read from"; }

constexpr OperationKind moving_kind(Direction direction) noexcept {
  return direction == Direction::write ? OperationKind::put : OperationKind::read;
}

class RmaOperation final : public MeteredOperation<void> {
 public:
  RmaOperation(const RmaRequest& move, SegmentList list, Clock::time_point called_at = Clock::now());
  /// For one whose data has moved inside its call.
  RmaOperation(const RmaRequest& move, Stopwatch watch, std::uint64_t size);
  /// For a small slice of host memory without a signal, which may well need no transfer.
  RmaOperation(Peer& peer, Direction direction, const LocalBytes& local, const RemoteState& remote,
               std::uint64_t offset)
      : MeteredOperation(peer, verb_for(direction), moving_kind(direction)),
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
  class ListTransfer;
  struct DeleteTransfer {
    void operator()(ListTransfer* transfer) const noexcept;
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
  /// The successful end of one that has a transfer.
  void finish_timed() noexcept {
    elapsed_ += Clock::now().time_since_epoch();
    finish_metered();
  }
  [[nodiscard]] std::optional<Timing> timing() const noexcept override {
    return Timing{size_, std::chrono::duration<double>{elapsed_}.count()};
  }
  bool try_copy_now();
  void make_transfer();
  Segment segment() noexcept {
    const InPlace* in_place = std::get_if<InPlace>(&local_);
    return {in_place != nullptr ? in_place->data : std::get_if<Carried>(&local_)->data(), offset_, size_};
  }

  Direction direction_ = Direction::write;
  bool is_grant_ = false;
  Location remote_;
  std::unique_ptr<ListTransfer, DeleteTransfer> transfer_;
  Clock::duration elapsed_{};  // The time of the call is subtracted first, and that of the completion added later.
  Handle key_;
  std::uint64_t offset_ = 0;
  std::variant<std::monostate, Carried, InPlace> local_;
};
static_assert(sizeof(RmaOperation) <= 3 * cache_line);

}  // namespace weft::detail
