// An atomic tries `RmaInitiator::try_now`, and otherwise becomes an operation: with_lane -> with_peer -> done.
#include "actors/peer/peer_operation.hpp"
#include "actors/rma/rma_initiator.hpp"
#include "actors/transfer/arguments.hpp"
#include "engine/support/assert.hpp"

namespace weft::detail {
namespace {

/// The part that a future refers to. It is small, because it may pass between two cores.
class AtomicOperation final : public PeerOperation<std::uint64_t> {
 public:
  AtomicOperation(PeerServices& peer, RmaInitiator& rma, const RemoteState& region, std::uint64_t offset,
                  const AtomicRequest& request)
      : PeerOperation(peer, OperationKind::atomic),
        is_grant_(region.is_grant),
        rma_(rma),
        key_(region.handle),
        offset_(offset),
        request_(request) {}

 private:
  class Inflight;
  void start() override;
  void stop(Errc reason) override {
    fail_in_flight(in_doubt(stopped(reason), "It had been sent, so it may be applied all the same."));
  }
  void finish_applied(std::uint64_t before) {
    row_->bytes += sizeof before;
    finish_metered(before);
  }

  bool is_grant_;
  RmaInitiator& rma_;
  Handle key_;
  std::uint64_t offset_;
  AtomicRequest request_;
};
static_assert(sizeof(AtomicOperation) <= 3 * cache_line);

/// An atomic that a card or the peer's worker has to apply. It stays in flight until it is answered, even if its future
/// has been cancelled, and then deletes itself.
class AtomicOperation::Inflight final : public Pooled, InflightOps::Entry, PendingRequest, LaneAtomic {
 public:
  explicit Inflight(AtomicOperation& operation) noexcept
      : LaneAtomic(operation.key_, operation.offset_, operation.request_),
        operation_(&operation),
        rma_(operation.rma_) {}

  void start() {
    rma_.inflight().add(*this, false);
    if (!rma_.try_post_atomic(*this)) return ask_peer();
    state_ = State::with_lane;
  }

 private:
  enum class State : std::uint8_t { unsent, with_lane, with_peer };

  void on_outcome(Outcome outcome, std::uint64_t before) override {
    WEFT_ASSERT(state_ == State::with_lane);
    state_ = State::unsent;
    if (outcome == Outcome::applied) return succeed(before);
    if (rma_.peer().has_ended()) return on_end(rma_.peer().why_not_open());
    if (outcome == Outcome::declined) return ask_peer();
    leave({Errc::outcome_unknown, "its RDMA path died, so it was applied once or not at all. Read the word to tell."});
  }

  void ask_peer() {
    WEFT_ASSERT(state_ == State::unsent);
    state_ = State::with_peer;
    PeerMetrics& metrics = rma_.peer().metrics();
    operation_->row_ = &metrics.of(OperationKind::atomic, Protocol::atomic, metrics.frame_route());
    rma_.send_atomic(*this, id_,
                     {.operation = request.kind,
                      .key = key,
                      .offset = offset,
                      .operand = request.operand,
                      .expected = request.expected},
                     Urgency::may_wait);
  }

  void on_answer(const Answer& answer) override {
    WEFT_ASSERT(state_ == State::with_peer);
    if (answer.refusal != Refusal::none) return leave(why_refused(answer.refusal, operation_->is_grant_));
    succeed(answer.value);
  }

  void on_end(const Error& cause) override {
    if (state_ == State::with_lane) return;  // The lane is closing, and will call `on_outcome`.
    leave(in_doubt(cause, "It may have been applied before."));
  }

  void succeed(std::uint64_t before) {
    if (!operation_->ready()) operation_->finish_applied(before);
    leave({});
  }

  void leave(const Error& cause) {
    if (!operation_->ready()) rma_.inflight().fail(*this, *operation_, operation_->error(cause));
    if (id_ != 0) rma_.forget_atomic(id_);
    rma_.inflight().remove(*this);
    delete this;
  }

  Ref<AtomicOperation> operation_;
  RmaInitiator& rma_;
  std::uint64_t id_ = 0;
  State state_ = State::unsent;
};

void AtomicOperation::start() {
  begin_metering(sizeof(std::uint64_t));
  if (wants_range()) start_range();
  if (fail_if_closed()) return;
  peer_.loop().note_urgent();
  row_ = &peer_.metrics().immediate_row(kind());
  claim_line(bytes_of(key_).data());  // The worker writes to the operation's other two cache lines anyway.
  Inflight* inflight = nullptr;
  or_fail_for_memory([&] {
    if (std::uint64_t before = 0; rma_.try_apply(key_, offset_, request_, before)) return finish_applied(before);
    inflight = new Inflight{*this};
  });
  if (inflight != nullptr) inflight->start();
}

[[gnu::cold, gnu::noinline]] Future<std::uint64_t> refuse_atomic(PeerServices& peer, const RemoteSlice& word) {
  const Error cause = blame(describe_operation(OperationKind::atomic, peer), "the word",
                            why_no_word(word, peer.context, Access::read_write));
  return Future<std::uint64_t>{peer.metrics().refuse(peer.executor, OperationKind::atomic, cause)};
}

[[gnu::noinline, gnu::flatten]] Future<std::uint64_t> enter_and_apply(PeerServices& peer, RmaInitiator& rma,
                                                                      const RemoteState& region, std::uint64_t offset,
                                                                      const AtomicRequest& request) {
  const Executor::Entry entry{peer.executor};
  if (std::uint64_t before = 0; entry && rma.try_now(entry, region.handle, offset, request, before))
    return Future<std::uint64_t>{std::in_place, before};
  return launch<AtomicOperation>(entry, peer, rma, region, offset, request);
}

}  // namespace

Future<std::uint64_t> atomic(PeerServices& peer, RmaInitiator& rma, const RemoteSlice& word,
                             const AtomicRequest& request) {
  const RemoteState* region = resolve_word(word, peer.context, Access::read_write);
  if (region == nullptr) return refuse_atomic(peer, word);
  if (const Executor::FastEntry fast_entry{peer.executor}; fast_entry) [[likely]] {
    if (std::uint64_t before = 0; rma.try_now(fast_entry, region->handle, word.offset(), request, before)) [[likely]]
      return Future<std::uint64_t>{std::in_place, before};
  }
  return enter_and_apply(peer, rma, *region, word.offset(), request);
}

}  // namespace weft::detail
