// The life of one connection: open -> draining -> close_sent -> ended -> gone.
//
// A close is graceful. Each side drains its own operations, sends `Close`, and serves the other's until it has heard
// the other's `Close` too. A connection that is lost or cut ends at once, from any state. It is gone when its lanes
// have handed every chunk back, no `Hold` is left, and the handlers of its last active messages have run.
#pragma once

#include "actors/wire/outbox.hpp"
#include "engine/runtime/executor.hpp"
#include "engine/settings/config.hpp"

namespace weft::detail {

/// Waits until a connection is gone.
class CloseWaiter : public Link<CloseWaiter> {
 public:
  /// `outcome` is empty after a close by either side.
  virtual void on_gone(const Error& outcome) = 0;

 protected:
  ~CloseWaiter() = default;
};

class Lifecycle : Immovable {
 public:
  enum class State : std::uint8_t { open, draining, close_sent, ended, gone };

  /// Owns the connection's protocols and lanes.
  class Owner {
   public:
    /// The application has closed this side. It may come after the peer's `Close`, and more than once.
    virtual void on_local_close() = 0;
    /// The connection has stopped taking new operations.
    virtual void on_draining() = 0;
    /// Whether none of this side's operations is in flight.
    [[nodiscard]] virtual bool is_drained() const = 0;
    /// Must fail all operations with `cause`, and close the lanes.
    virtual void on_ended(const Error& cause) = 0;
    /// Destroys the lanes if all of them have closed, and says whether they had.
    virtual bool try_release_lanes() = 0;
    /// `peer_down` says why the peer went down. It is empty if this side closed first and did not lose the peer.
    virtual void on_gone(const Error& peer_down) = 0;
    /// Ends each review of a connection that is gone. It may destroy the lifecycle.
    virtual void delete_if_unused() = 0;

   protected:
    ~Owner() = default;
  };

  /// `peer_name` must outlive this object.
  Lifecycle(Owner& owner, Executor& executor, Outbox& outbox, const Config& config, std::string_view peer_name) noexcept
      : owner_(owner), executor_(executor), outbox_(outbox), config_(config), peer_name_(peer_name) {}

  [[nodiscard]] State state() const noexcept { return state_; }
  [[nodiscard]] Error why_not_open() const;
  /// Null until the connection has ended, and then what a `CloseWaiter` is told. Any thread may call.
  [[nodiscard]] const Error* outcome() const noexcept {
    // Acquire: sees `outcome_`, which never changes after the release store in `end`.
    return has_outcome_.load(std::memory_order_acquire) ? &outcome_ : nullptr;
  }

  /// For a connection that has ended and was not lost: whether the peer began its close, or left on purpose.
  [[nodiscard]] bool was_closed_by_peer() const noexcept {
    return !is_ending_by_choice_ && (has_peer_closed_ || !outcome_);
  }

  /// The futures of `Endpoint::close` and `Endpoint::closed`. Any thread may call.
  Future<void> close_and_wait();
  Future<void> closed();

  /// Starts a graceful close, unless one has begun.
  void close();
  /// The same for a connection that nothing refers to. Its own operations take as long as they need.
  void close_when_done();
  /// The same because the last handle was dropped, which the peer is told.
  void close_as_dropped();
  [[nodiscard]] bool was_dropped() const noexcept { return was_dropped_; }
  /// Ends the connection at once, by this side's choice.
  void cut(const Error& cause);
  void on(const Close& frame);
  /// A lane has lost the peer. A cause of `Errc::closed` says that the peer left on purpose.
  void on_lost(const Error& cause);
  void wait_until_gone(CloseWaiter& waiter);

  /// Has the end of the turn check whether the next state has been reached.
  void review_soon() noexcept {
    if (state_ != State::open) executor_.loop().defer(review_);
  }
  void add_hold() noexcept { ++holds_; }
  void remove_hold() noexcept {
    if (--holds_ == 0 && state_ >= State::ended) review_soon();
  }

  /// One of the peer's queues of active messages has got work for a handler, or has none left.
  void on_handler_due(bool is_due) noexcept;

 private:
  class Wait;
  [[nodiscard]] bool is_handler_due() const noexcept {
    // Acquire: sees what the handlers did before the release store in `on_handler_due`.
    return handlers_due_.load(std::memory_order_acquire) != 0;
  }
  [[nodiscard]] Error closed_because(const char* what) const;
  void tell_waiters();
  void start_draining();
  void limit_close();
  void on_close_timeout();
  void end(const Error& cause, const Error& outcome);
  void review();

  State state_ = State::open;
  bool has_peer_closed_ = false;
  bool is_ending_by_choice_ = false;  // This side closed first, and has not lost the peer since.
  bool was_dropped_ = false;
  bool has_peer_dropped_ = false;
  std::atomic<bool> has_outcome_{false};
  std::atomic<unsigned> handlers_due_{0};
  unsigned holds_ = 0;
  Owner& owner_;
  Executor& executor_;
  Outbox& outbox_;
  const Config& config_;
  std::string_view peer_name_;
  Error cause_;  // What operations fail with, once the connection has ended.
  Error outcome_;
  List<CloseWaiter> waiters_;
  Timer close_timer_{Callback::to<&Lifecycle::on_close_timeout>(this)};
  Deferred review_{Callback::to<&Lifecycle::review>(this)};
};

}  // namespace weft::detail
