// The transitions between a connection's states.
#include "actors/peer/lifecycle.hpp"

#include "engine/observe/log.hpp"
#include "engine/runtime/operation.hpp"
#include "engine/support/assert.hpp"

namespace weft::detail {

/// Waits until the connection is gone, and may start its close first.
class Lifecycle::Wait final : public Operation<void>, CloseWaiter {
 public:
  Wait(Lifecycle& lifecycle, bool starts_close) noexcept
      : Operation(lifecycle.executor_), lifecycle_(lifecycle), starts_close_(starts_close) {}

 private:
  void start() override {
    if (starts_close_) lifecycle_.close();
    lifecycle_.wait_until_gone(*this);
  }
  void stop(Errc reason) override {
    if (starts_close_) return lifecycle_.cut(stopped(reason, "The connection was cut."));
    unlink();
    on_gone(stopped(reason));
  }
  void on_gone(const Error& outcome) override { outcome ? finish_with(error(outcome)) : finish(); }
  [[nodiscard]] std::string describe() const override {
    return concat(starts_close_ ? "close of " : "connection to ", lifecycle_.peer_name_);
  }

  Lifecycle& lifecycle_;
  bool starts_close_;
};

Future<void> Lifecycle::close_and_wait() { return launch<Wait>(executor_, *this, true); }

Future<void> Lifecycle::closed() {
  const Executor::Entry entry{executor_};
  // Another thread need not wait for a turn of the worker to learn of an end that is known.
  if (entry || outcome() == nullptr || is_handler_due()) return launch<Wait>(entry, *this, false);
  if (!outcome_) return Future<void>{std::in_place};
  return Future<void>{make_error(code_of(outcome_), "connection to ", peer_name_, ": ", outcome_.message())};
}

Error Lifecycle::why_not_open() const {
  WEFT_ASSERT(state_ != State::open);
  if (state_ >= State::ended) return cause_;
  return closed_because(has_peer_closed_ ? "the peer is closing the connection" : "the endpoint was closed");
}

Error Lifecycle::closed_because(const char* what) const {
  constexpr const char* dropped = ", because the peer dropped its Endpoint. It must keep that while it wants a reply";
  return make_error(Errc::closed, what, has_peer_dropped_ ? dropped : "");
}

void Lifecycle::close() {
  close_when_done();
  limit_close();
}

void Lifecycle::close_when_done() {
  if (state_ >= State::ended) return;
  is_ending_by_choice_ |= state_ == State::open;
  owner_.on_local_close();
  start_draining();
}

void Lifecycle::close_as_dropped() {
  was_dropped_ |= state_ == State::open;
  close_when_done();
}

void Lifecycle::on(const Close& frame) {
  if (frame.has_failed != 0)
    return on_lost({Errc::peer_lost, "its worker ran out of memory, and may have dropped messages"});
  has_peer_closed_ = true;
  has_peer_dropped_ = frame.was_dropped != 0;
  start_draining();
  limit_close();
}

void Lifecycle::limit_close() {
  if (state_ < State::ended && !close_timer_.is_set()) executor_.loop().set(close_timer_, config_.close_timeout);
}

void Lifecycle::start_draining() {
  if (state_ == State::open) {
    state_ = State::draining;
    owner_.on_draining();
  }
  review_soon();
}

void Lifecycle::on_close_timeout() {
  WEFT_ASSERT(state_ == State::draining || state_ == State::close_sent);
  log_trouble(config_, peer_name_, ": the close took longer than WEFT_CLOSE_TIMEOUT, so the connection is cut");
  cut(make_error(
      Errc::timed_out,
      "operations were still in flight, or the peer silent, after WEFT_CLOSE_TIMEOUT. The connection was cut."));
}

void Lifecycle::cut(const Error& cause) {
  if (state_ < State::ended) end({Errc::closed, "the connection was closed: " + cause.message()}, cause);
}

void Lifecycle::on_lost(const Error& cause) {
  if (state_ >= State::ended) return;
  if (code_of(cause) == Errc::closed) return end(make_error(Errc::closed, "the peer is gone: ", cause.message()), {});
  const Error loss = make_error(code_of(cause), "the peer was lost: ", cause.message());
  log_trouble(config_, peer_name_, ": ", loss.message());
  is_ending_by_choice_ = false;
  end(loss, loss);
}

void Lifecycle::end(const Error& cause, const Error& outcome) {
  WEFT_ASSERT(state_ < State::ended);
  state_ = State::ended;
  close_timer_.cancel();
  cause_ = cause;
  outcome_ = outcome;
  // Release: publishes `outcome_` to `outcome`. A thread that sees an operation fail below sees this too.
  has_outcome_.store(true, std::memory_order_release);
  if (code_of(cause) == Errc::closed) log(config_, LogLevel::info, peer_name_, ": ", cause.message());
  outbox_.close();
  owner_.on_ended(cause);
}

void Lifecycle::wait_until_gone(CloseWaiter& waiter) {
  if (state_ == State::gone && !is_handler_due()) return waiter.on_gone(outcome_);
  waiters_.push_back(waiter);
}

void Lifecycle::tell_waiters() {
  while (CloseWaiter* waiter = pop_front(waiters_)) waiter->on_gone(outcome_);
}

void Lifecycle::on_handler_due(bool is_due) noexcept {
  // Relaxed: only the worker writes it. Release: see `is_handler_due`.
  const unsigned before = handlers_due_.load(std::memory_order_relaxed);
  handlers_due_.store(is_due ? before + 1 : before - 1, std::memory_order_release);
  if (state_ < State::ended || is_handler_due()) return;
  // A handler that is set after the end may still find messages.
  state_ == State::gone ? tell_waiters() : review_soon();
}

void Lifecycle::review() {
  if (state_ < State::ended && owner_.is_drained()) {
    limit_close();
    if (std::exchange(state_, State::close_sent) == State::draining)
      outbox_.send(Close{.was_dropped = static_cast<std::uint8_t>(was_dropped_)});
    if (has_peer_closed_ && outbox_.is_free()) end(closed_because("the connection was closed"), {});
  }
  if (state_ == State::ended && holds_ == 0 && !is_handler_due() && owner_.try_release_lanes()) {
    state_ = State::gone;
    tell_waiters();
    if (is_ending_by_choice_) {
      owner_.on_gone({});
    } else {
      owner_.on_gone(outcome_ ? outcome_ : Error{Errc::closed, "the peer closed the connection"});
    }
  }
  if (state_ == State::gone) owner_.delete_if_unused();
}

}  // namespace weft::detail
