// An atomic that cannot finish inside its call.
#include "actors/rma/atomic.hpp"

#include "actors/transfer/arguments.hpp"
#include "actors/transfer/metered_operation.hpp"
#include "engine/support/copy.hpp"

namespace weft::detail {
namespace {

constexpr const char* atomic_verb = "atomic on";

/// The part that a future refers to. It is small, because it may pass between two cores.
class RemoteAtomic final : public MeteredOperation<std::uint64_t> {
 public:
  RemoteAtomic(Peer& peer, const RemoteState& region, std::uint64_t offset, const AtomicRequest& request)
      : MeteredOperation(peer, atomic_verb, OperationKind::atomic),
        is_grant_(region.is_grant),
        key_(region.handle),
        offset_(offset),
        request_(request) {}

 private:
  class Inflight;
  void start() override;
  void stop(Errc reason) override {
    fail_late(in_doubt(stopped(reason), "It had been sent, so it may be applied all the same."));
  }
  void finish_applied(std::uint64_t before) {
    row_->bytes += sizeof before;
    finish_metered(before);
  }

  bool is_grant_;
  Handle key_;
  std::uint64_t offset_;
  AtomicRequest request_;
};
static_assert(sizeof(RemoteAtomic) <= 3 * cache_line);

/// One that a card or the peer's worker has to apply. It stays in the inflight until it is answered, even if its future
/// has completed.
class RemoteAtomic::Inflight final : public Pooled, InflightOps::Entry, PendingRequest, LaneAtomic {
 public:
  explicit Inflight(RemoteAtomic& operation) noexcept
      : LaneAtomic(operation.key_, operation.offset_, operation.request_),
        operation_(&operation),
        peer_(operation.peer_) {}

  void start() {
    peer_.inflight.add(*this, false);
    is_with_lane_ = peer_.inflight.served_atomics == 0 && peer_.try_post_atomic(*this);
    if (!is_with_lane_) ask_worker();
  }

 private:
  void on_outcome(Outcome outcome, std::uint64_t before) override {
    is_with_lane_ = false;
    if (outcome == Outcome::applied) return succeed(before);
    if (peer_.has_ended()) return on_end(peer_.why_not_open());
    if (outcome == Outcome::declined) return ask_worker();
    leave({Errc::outcome_unknown, "its RDMA path died, so it was applied once or not at all. Read the word to tell."});
  }

  void ask_worker() {
    operation_->row_ = &peer_.metrics.of(OperationKind::atomic, Protocol::atomic, peer_.metrics.frame_route());
    id_ = peer_.requests.add(*this);
    ++peer_.inflight.served_atomics;
    peer_.outbox.send(Atomic{.operation = request.kind,
                             .id = id_,
                             .key = key,
                             .offset = offset,
                             .operand = request.operand,
                             .expected = request.expected},
                      Urgency::may_wait);
  }

  void on_answer(const Answer& answer) override {
    if (answer.refusal != Refusal::none) return leave(why_refused(answer.refusal, operation_->is_grant_));
    succeed(answer.value);
  }

  void on_end(const Error& cause) override {
    if (is_with_lane_) return;  // It is about to hand it back.
    leave(in_doubt(cause, "It may have been applied before."));
  }

  void succeed(std::uint64_t before) {
    if (!operation_->ready()) operation_->finish_applied(before);
    leave({});
  }

  void leave(const Error& cause) {
    if (!operation_->ready()) operation_->fail_for_flush(*this, operation_->error(cause));
    if (id_ != 0) {
      peer_.requests.remove(id_);
      --peer_.inflight.served_atomics;
    }
    peer_.inflight.remove(*this);
    delete this;
  }

  Ref<RemoteAtomic> operation_;
  Peer& peer_;
  std::uint64_t id_ = 0;
  bool is_with_lane_ = false;
};

void RemoteAtomic::start() {
  begin_metering(sizeof(std::uint64_t));
  if (is_turned_away()) return;
  row_ = &peer_.metrics.usual(kind());
  claim_line(bytes_of(key_).data());  // The one line of a posted atomic that nothing else here writes.
  Inflight* pending = nullptr;
  or_fail_for_memory([&] {
    if (std::uint64_t before = 0; peer_.try_atomic_now(key_, offset_, request_, before)) return finish_applied(before);
    pending = new Inflight{*this};
  });
  if (pending != nullptr) pending->start();
}

/// The fast path: on the worker's own thread, an atomic on mapped memory happens inside the call.
[[gnu::always_inline]] inline Future<std::uint64_t> atomic_in_call(Peer& peer, const RemoteState& region,
                                                                   std::uint64_t offset, const AtomicRequest& request,
                                                                   Stopwatch watch) {
  std::uint64_t before = 0;
  if (!peer.try_atomic_now(region.handle, offset, request, before))
    return launch<RemoteAtomic>(peer.executor, peer, region, offset, request);
  peer.metrics.usual(OperationKind::atomic).succeed_in_call(watch, sizeof before);
  return Future<std::uint64_t>{std::in_place, before};
}

[[gnu::noinline]] Future<std::uint64_t> atomic_timed(Peer& peer, const RemoteState& region, std::uint64_t offset,
                                                     const AtomicRequest& request) {
  return atomic_in_call(peer, region, offset, request, peer.metrics.usual(OperationKind::atomic).begin_in_call());
}

}  // namespace

Future<std::uint64_t> atomic(Peer& peer, const RemoteSlice& word, const AtomicRequest& request) {
  const RemoteState* region = resolve_word(word, peer.context, Access::read_write);
  if (region == nullptr) {
    return Future<std::uint64_t>{peer.metrics.refuse(
        peer.executor, OperationKind::atomic,
        blame(concat(atomic_verb, " ", peer.name), "the word", why_no_word(word, peer.context, Access::read_write)))};
  }
  if (const Executor::Entry entry{peer.executor}; entry && peer.is_open()) {
    if (peer.metrics.usual(OperationKind::atomic).is_due()) [[unlikely]]
      return atomic_timed(peer, *region, word.offset(), request);
    return atomic_in_call(peer, *region, word.offset(), request, {});
  }
  return launch<RemoteAtomic>(peer.executor, peer, *region, word.offset(), request);
}

}  // namespace weft::detail
