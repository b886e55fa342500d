// An atomic that cannot finish inside its call.
#include "actors/atomic/atomic.hpp"

#include "actors/peer/peer_operation.hpp"
#include "actors/transfer/arguments.hpp"

namespace weft::detail {
namespace {

constexpr const char* atomic_verb = "atomic on";

class RemoteAtomic final : public PeerOperation<std::uint64_t>, Ledger::Entry, Request, LaneAtomic {
 public:
  RemoteAtomic(Peer& peer, const RemoteState& region, std::uint64_t at, const AtomicRequest& what)
      : PeerOperation(peer, atomic_verb), LaneAtomic(region.handle, at, what), is_grant_(region.is_grant) {}

 private:
  void start() override {
    if (is_turned_away()) return;
    if (std::uint64_t before = 0; peer_.try_atomic_now(key, offset, request, before)) {
      peer_.immediate_atomics.count(sizeof before);
      return finish(before);
    }
    add_ref();  // It stays in the ledger until it is answered, even if its future has completed.
    peer_.ledger.add(*this, false);
    is_with_lane_ = peer_.ledger.served_atomics == 0 && peer_.message_lane().post_atomic(*this);
    if (!is_with_lane_) ask_worker();
  }

  void on_outcome(Outcome outcome, std::uint64_t before) override {
    is_with_lane_ = false;
    if (outcome == Outcome::applied) {
      peer_.immediate_atomics.count(sizeof before);
      if (!ready()) finish(before);
      return leave({});
    }
    if (peer_.has_ended()) return on_end(peer_.why_not_open());
    if (outcome == Outcome::declined) return ask_worker();
    leave({Errc::outcome_unknown, "its RDMA path died, so it was applied once or not at all. Read the word to tell."});
  }

  void ask_worker() {
    id_ = peer_.requests.add(*this);
    ++peer_.ledger.served_atomics;
    peer_.outbox.send(Atomic{.operation = request.kind,
                             .id = id_,
                             .key = key,
                             .offset = offset,
                             .operand = request.operand,
                             .expected = request.expected},
                      Lane::Urgency::may_wait);
  }

  void stop(Errc reason) override {
    fail_late(stopped(reason, "It had been sent, so it may be applied all the same."));
  }

  void on_answer(const Answer& answer) override {
    if (answer.refusal != Refusal::none) return leave(why_refused(answer.refusal, is_grant_));
    peer_.tallies.of(Protocol::atomic, peer_.frame_route).count(sizeof answer.value);
    if (!ready()) finish(answer.value);
    leave({});
  }

  void on_end(const Error& cause) override {
    if (is_with_lane_) return;  // It is about to hand it back.
    leave(make_error(code_of(cause), cause.message(), ". It may have been applied before."));
  }

  void leave(const Error& cause) {
    if (!ready()) fail_for_flush(cause);
    if (id_ != 0) {
      peer_.requests.remove(id_);
      --peer_.ledger.served_atomics;
    }
    peer_.ledger.remove(*this);
    release();
  }

  std::uint64_t id_ = 0;
  bool is_with_lane_ = false;
  bool is_grant_;
};

}  // namespace

Future<std::uint64_t> atomic(Peer& peer, const RemoteSlice& word, const AtomicRequest& request) {
  const RemoteState* region = resolve_word(word, peer.context, Access::read_write);
  if (region == nullptr) {
    return Future<std::uint64_t>{
        blame(concat(atomic_verb, " ", peer.name), "the word", why_no_word(word, peer.context, Access::read_write))};
  }
  if (const Executor::Entry entry{peer.executor}; entry && peer.is_open()) {
    if (std::uint64_t before = 0; peer.try_atomic_now(region->handle, word.offset(), request, before)) {
      peer.immediate_atomics.count(sizeof before);
      return Future<std::uint64_t>{std::in_place, before};
    }
  }
  return launch<RemoteAtomic>(peer.executor, peer, *region, word.offset(), request);
}

}  // namespace weft::detail
