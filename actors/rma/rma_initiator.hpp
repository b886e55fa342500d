// The initiator's side of one-sided operations on one peer: their immediate paths, and the state that orders the rest.
#pragma once

#include "actors/message/send_queue.hpp"
#include "actors/rma/earlier_failure_check.hpp"
#include "actors/rma/failed_put_fence.hpp"
#include "actors/rma/inflight_ops.hpp"

namespace weft::detail {

constexpr OperationKind rma_kind(Direction direction) noexcept {
  return direction == Direction::write ? OperationKind::put : OperationKind::read;
}

class RmaInitiator : Immovable {
 public:
  /// `lane` carries the peer's frames. It is used only until the connection has ended.
  RmaInitiator(PeerServices& peer, Lane& lane, TransferRouter& router, SendQueue& send_queue) noexcept
      : peer_(peer),
        lane_(lane),
        direct_(or_none(lane.direct())),
        router_(router),
        send_queue_(send_queue),
        may_copy_directly_(peer.config.packing != PackingChoice::always) {}

  [[nodiscard]] PeerServices& peer() const noexcept { return peer_; }
  [[nodiscard]] TransferRouter& router() const noexcept { return router_; }
  [[nodiscard]] SendQueue& send_queue() const noexcept { return send_queue_; }
  [[nodiscard]] InflightOps& inflight() noexcept { return inflight_; }
  [[nodiscard]] const InflightOps& inflight() const noexcept { return inflight_; }
  [[nodiscard]] FailedPutFence& fence() noexcept { return fence_; }
  [[nodiscard]] EarlierFailureCheck& failure_check() noexcept { return failure_check_; }

  /// The immediate path of a put or a read: this core copies one segment of host memory through a mapping. The caller
  /// counts the operation with `watch`. False has changed nothing, and a transfer will either work or say why not.
  template <class Guard>
  [[gnu::always_inline]] bool try_now(const Guard& guard, Direction direction, const Handle& key,
                                      const Segment& segment, Stopwatch& watch) {
    if (!peer_.is_open() || !peer_.metrics().immediate_row(rma_kind(direction)).try_begin_in_call(guard, watch) ||
        !(is_fast_entry<Guard> ? direct_.cached_mapping().try_copy(direction, key, segment)
                               : try_copy(direction, key, segment))) [[unlikely]]
      return false;
    ++peer_.metrics().list_segments;
    return true;
  }
  /// False spares a look into the peer's table of keys, which takes 3% of a small put.
  [[nodiscard]] bool may_be_mapped(const Location& remote) const noexcept {
    return remote.kind != MemoryKind::heap || !peer_.has_shared_frames;
  }
  /// The copy alone, for an operation that has started.
  bool try_copy(Direction direction, const Handle& key, const Segment& segment) {
    return direct_.cached_mapping().try_copy(direction, key, segment) ||
           (may_copy_directly_ && fence_.is_open() && direct_.copy_now(direction, key, segment));
  }

  /// The immediate path of an atomic: this core applies it through a mapping, counts it, and sets `before`.
  template <class Guard>
  [[gnu::always_inline]] bool try_now(const Guard& guard, const Handle& key, std::uint64_t offset,
                                      const AtomicRequest& request, std::uint64_t& before) {
    MetricsRow& row = peer_.metrics().immediate_row(OperationKind::atomic);
    Stopwatch watch;
    if (!peer_.is_open() || !row.try_begin_in_call(guard, watch) || !try_apply(key, offset, request, before))
      return false;
    row.succeed_in_call(watch, sizeof before);
    return true;
  }
  /// The atomic alone, for a signal or an operation that has started.
  bool try_apply(const Handle& key, std::uint64_t offset, const AtomicRequest& request, std::uint64_t& before) {
    return atomics_at_peer_ == 0 && direct_.atomic_now(key, offset, request, before);
  }

  /// Lends the atomic to the lane, if the peer's card can apply it.
  bool try_post_atomic(LaneAtomic& atomic) { return atomics_at_peer_ == 0 && direct_.post_atomic(atomic); }
  /// Has the peer's worker apply the atomic. `id` is set before the frame is sent, and is for `forget_atomic`.
  void send_atomic(PendingRequest& request, std::uint64_t& id, Atomic frame, Urgency urgency) {
    frame.id = id = peer_.requests().add(request);
    ++atomics_at_peer_;
    peer_.outbox().send(frame, urgency);
  }
  void forget_atomic(std::uint64_t id) noexcept {
    peer_.requests().remove(id);
    --atomics_at_peer_;
  }

  /// Never 0.
  std::uint32_t next_tally() noexcept { return last_tally_ = last_tally_ % Chunk::max_tally + 1; }
  /// The sum of `early_charge` over the early signals that the peer has not answered.
  [[nodiscard]] std::uint64_t& early_charges() noexcept { return early_charges_; }

  /// Holds new puts back until `failed_put` leaves the fence.
  void block_puts(FailedPutFence::Entry& failed_put) noexcept {
    fence_.block(failed_put);
    // Only `copy_now` enables the cached mapping again, so a copy through that need not check the fence.
    direct_.cached_mapping().copies_left = 0;
  }
  /// Asks the lane, which may know before the loop has noticed.
  [[nodiscard]] bool is_peer_gone() { return peer_.has_ended() || lane_.is_peer_gone(); }

 private:
  /// Declines everything, and so spares the immediate paths a test for a lane without that role.
  struct NoDirectAccess final : DirectAccess {};
  DirectAccess& or_none(DirectAccess* direct) noexcept { return direct != nullptr ? *direct : no_direct_access_; }

  NoDirectAccess no_direct_access_;
  PeerServices& peer_;
  Lane& lane_;
  DirectAccess& direct_;
  TransferRouter& router_;
  SendQueue& send_queue_;
  bool may_copy_directly_;
  /// While the peer's worker has atomics to answer, later ones go the same way, so that they keep their order.
  unsigned atomics_at_peer_ = 0;
  std::uint32_t last_tally_ = 0;
  std::uint64_t early_charges_ = 0;
  FailedPutFence fence_{peer_.loop()};
  InflightOps inflight_{peer_};
  EarlierFailureCheck failure_check_{peer_.loop()};
};

/// This core applies an atomic where the word is mapped, and otherwise the peer's card or worker does.
Future<std::uint64_t> atomic(PeerServices& peer, RmaInitiator& rma, const RemoteSlice& word,
                             const AtomicRequest& request);
/// Waits for the earlier one-sided operations, and for the peer to confirm the earlier messages.
Future<void> flush(PeerServices& peer, RmaInitiator& rma);

}  // namespace weft::detail
