// Flush and close.
#include "actors/rma/flush.hpp"

#include "actors/transfer/metered_operation.hpp"

namespace weft::detail {
namespace {

/// Waits for two things side by side: the earlier one-sided operations, and the peer's word on the earlier messages.
/// With neither outstanding it needs nothing from the peer.
class Flushing final : public MeteredOperation<void>, InflightOps::Entry, SendQueue::Entry, PendingRequest {
 public:
  explicit Flushing(Peer& peer) noexcept : MeteredOperation(peer, "flush to", OperationKind::flush) {}

 private:
  void start() override {
    try {
      begin();
    } catch (const std::exception&) {  // It may be in no list yet, so the end of the connection would not find it.
      peer_.loop.break_down();
      on_end(Error::from_current_exception());
    }
  }

  void begin() {
    begin_metering(0);
    row_ = &peer_.metrics.of(kind());
    if (is_turned_away()) return;
    peer_.await_kernel_posts();
    last_round_ = peer_.inflight.failures.end_round();
    SendQueue& send_queue = peer_.send_queue;
    awaits_peer_ = send_queue.has_queue() || send_queue.sent != send_queue.confirmed;
    notes_ = send_queue.notes_sent;
    if (awaits_peer_) send_queue.enqueue(*this);
    if (!peer_.inflight.empty()) return peer_.inflight.add_barrier(*this);
    peer_.inflight.add(*this, false);
    on_first();
  }

  bool try_send() override {
    SendQueue::Entry::unlink();
    messages_ = peer_.send_queue.sent;
    notes_ = peer_.send_queue.notes_sent;
    id_ = peer_.requests.add(*this);
    peer_.outbox.send(Flush{.id = id_});
    return true;
  }

  void on_answer(const Answer& /*answer*/) override {
    peer_.requests.remove(std::exchange(id_, 0));
    peer_.send_queue.confirmed = messages_;
    awaits_peer_ = false;
    if (is_first_) on_first();
  }

  void on_first() override {
    if (!std::exchange(is_first_, true)) notes_wanted_ = peer_.send_queue.notes_sent;
    if (!awaits_peer_ && notes_ < notes_wanted_) {  // An earlier operation has raised its note meanwhile.
      awaits_peer_ = true;
      return peer_.send_queue.enqueue(*this);
    }
    // A copy into mapped memory succeeds even if its owner has died.
    if (!awaits_peer_ && (messages_ != 0 || !peer_.is_gone())) conclude();
  }

  void conclude() {
    const Error unseen = peer_.inflight.failures.take(last_round_);
    leave();
    if (!unseen) return finish_metered();
    finish_with(error_quoting(code_of(unseen), "an earlier operation, whose future was dropped, has failed: ", unseen));
  }

  void stop(Errc reason) override { on_end(stopped(reason)); }
  void on_end(const Error& cause) override {
    leave();
    fail_late(cause);
  }

  void leave() {
    if (id_ != 0) peer_.requests.remove(id_);
    if (SendQueue::Entry::is_linked()) peer_.send_queue.remove(*this);
    peer_.inflight.remove(*this);
  }

  bool awaits_peer_ = false;
  bool is_first_ = false;
  std::uint64_t id_ = 0;
  std::uint64_t last_round_ = 0;
  std::uint64_t messages_ = 0;  // Sent before its frame.
  std::uint64_t notes_ = 0;
  std::uint64_t notes_wanted_ = 0;
};

class Closing final : public PeerOperation<void>, Peer::CloseWaiter {
 public:
  Closing(Peer& peer, bool is_active) noexcept
      : PeerOperation(peer, is_active ? "close of" : "connection to"), is_active_(is_active) {}

 private:
  void start() override {
    if (is_active_) peer_.close();
    peer_.await_end(*this);
  }
  void stop(Errc reason) override {
    if (is_active_) return peer_.cut(stopped(reason, "The connection was cut."));
    unlink();
    on_gone(stopped(reason));
  }
  void on_gone(const Error& cause) override {
    if (cause) return finish_with(error(cause));
    finish();
  }

  bool is_active_;
};

}  // namespace

Future<void> flush(Peer& peer) { return launch<Flushing>(peer.executor, peer); }
Future<void> close(Peer& peer) { return launch<Closing>(peer.executor, peer, true); }

Future<void> closed(Peer& peer) {
  const Executor::Entry entry{peer.executor};
  // Another thread need not wait for a turn of the worker to learn of an end that is known.
  const Error* verdict = entry ? nullptr : peer.published_verdict();
  if (verdict == nullptr) return launch<Closing>(entry, peer, false);
  if (!*verdict) return Future<void>{std::in_place};
  return Future<void>{make_error(code_of(*verdict), "connection to ", peer.name, ": ", verdict->message())};
}

}  // namespace weft::detail
