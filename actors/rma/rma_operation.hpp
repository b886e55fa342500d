// The queued form of a put or a read. The part that its future refers to is small, because it may pass between two
// cores. All that it takes to request a list and raise a signal is in a `ListTransfer`, which is made only if needed.
#pragma once

#include <variant>

#include "actors/peer/peer_operation.hpp"
#include "actors/rma/put_read.hpp"
#include "actors/rma/segment_list.hpp"
#include "engine/support/copy.hpp"

namespace weft::detail {

class RmaOperation final : public PeerOperation<void> {
 public:
  RmaOperation(const RmaRequest& request, SegmentList list, Clock::time_point called_at = Clock::now());
  /// Raises the signal of data that the immediate path has moved.
  RmaOperation(const RmaRequest& request, Stopwatch watch, std::uint64_t size);
  /// Takes a small slice of host memory without a signal from another thread. The worker tries the immediate path.
  RmaOperation(PeerServices& peer, RmaInitiator& rma, Direction direction, const LocalBytes& local,
               const RemoteState& remote, std::uint64_t offset)
      : PeerOperation(peer, rma_kind(direction)),
        remote_(remote.location),
        is_grant_(remote.is_grant),
        rma_(rma),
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
  /// A tiny put carries a copy of its bytes, which spares the worker two cache misses: the source, and its region.
  using Carried = std::array<std::byte, 16>;
  struct InPlace {
    std::byte* data;
    Ref<RegionState> region;
  };

  void start() override;
  void stop(Errc reason) override;
  void finish_with(Error cause) noexcept override;
  void start_clock(Clock::time_point called_at) noexcept { elapsed_ = -called_at.time_since_epoch(); }
  /// Completes an operation that has a `ListTransfer`.
  void finish_timed() noexcept {
    elapsed_ += Clock::now().time_since_epoch();
    finish_metered();
  }
  [[nodiscard]] std::optional<Timing> timing() const noexcept override {
    return Timing{size_, std::chrono::duration<double>{elapsed_}.count()};
  }
  [[nodiscard]] Direction direction() const noexcept {
    return kind() == OperationKind::put ? Direction::write : Direction::read;
  }
  bool try_now();
  ListTransfer* make_transfer();
  Segment segment() noexcept {
    const InPlace* in_place = std::get_if<InPlace>(&local_);
    return {in_place != nullptr ? in_place->data : std::get_if<Carried>(&local_)->data(), offset_, size_};
  }

  Location remote_;
  bool is_grant_ = false;
  RmaInitiator& rma_;
  std::unique_ptr<ListTransfer, DeleteTransfer> transfer_;
  Clock::duration elapsed_{};  // The time of the call is subtracted first, and that of the completion added later.
  Handle key_;
  std::uint64_t offset_ = 0;
  std::variant<std::monostate, Carried, InPlace> local_;
};
static_assert(sizeof(RmaOperation) <= 3 * cache_line);

}  // namespace weft::detail
