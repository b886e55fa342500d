// The state that a future shares with whoever completes it. Not part of the API.
#pragma once

#include <weft/detail/pooled.hpp>
#include <weft/result.hpp>

#include <atomic>
#include <chrono>
#include <optional>

namespace weft {

/// What a put or a read moved, and how long that took.
struct Timing {
  std::uint64_t bytes = 0;
  /// From the call to the completion. Reading the clock costs as much as a small copy does, so this is 0 for a buffer
  /// that was copied inside its call, or that had less than 16 KiB and was copied as soon as the worker saw it.
  double seconds = 0;
};

}  // namespace weft

namespace weft::detail {

using Clock = std::chrono::steady_clock;
class Executor;
class Relay;

/// The time `duration` from now, saturating where the sum would overflow.
template <class Rep, class Period>
Clock::time_point time_after(std::chrono::duration<Rep, Period> duration) {
  constexpr std::chrono::duration<double> century = std::chrono::hours{24 * 365 * 100};
  if (duration >= century) return Clock::time_point::max();
  return Clock::now() + std::chrono::ceil<Clock::duration>(std::max(duration, duration.zero()));
}

/// Caller's code that waits for a future. It is queued, and runs once its thread has left all protocol code.
class Continuation {
 public:
  virtual void resume() noexcept = 0;
  Continuation* next_continuation = nullptr;
  /// Set for code of Weft's own that never blocks. A caller that has borrowed a threaded worker may then run it.
  bool runs_anywhere = false;

 protected:
  ~Continuation() = default;
};

/// Starts with two references: the future's, and the one that `publish` gives up.
class StateBase : public Pooled, Immovable {
 public:
  virtual ~StateBase() = default;

  /// Asks the work to stop at `when`, failing with `reason`. Any thread may call.
  virtual void interrupt(Errc reason, Clock::time_point when) = 0;
  /// The worker that must run for this to complete, if there is one.
  virtual Executor* driver() noexcept = 0;
  /// True if that worker is always the same, and is the one that completes this.
  [[nodiscard]] virtual bool has_fixed_driver() const noexcept { return false; }
  /// For a coroutine, the way to what it awaits.
  virtual Relay* relay() noexcept { return nullptr; }
  /// For a put or a read that has succeeded.
  [[nodiscard]] virtual std::optional<Timing> timing() const noexcept { return std::nullopt; }

  // Acquire: sees the outcome stored before the addition in `publish`.
  [[nodiscard]] bool ready() const noexcept { return (word_.load(std::memory_order_acquire) & is_ready) != 0; }
  /// False if the state is ready, in which case `continuation` will not be resumed.
  bool attach(Continuation& continuation) noexcept {
    continuation_ = &continuation;
    // Release publishes `continuation_` to `publish`; acquire sees the outcome if `publish` came first.
    return (word_.fetch_or(has_continuation, std::memory_order_acq_rel) & is_ready) == 0;
  }
  /// Blocks, driving inline workers meanwhile. False if `deadline` came first.
  bool drive_until(Clock::time_point deadline);
  /// The same for the application, which gets an exception if it is inside a worker.
  bool wait_until(Clock::time_point deadline);

  // Relaxed: the caller already holds a reference.
  void add_ref() noexcept { word_.fetch_add(one_ref, std::memory_order_relaxed); }
  void release() noexcept {
    // Acquire, in both tests: the other holders' writes happen before the destructor. A sole holder skips the write.
    if (is_sole_holder() || word_.fetch_sub(one_ref, std::memory_order_acq_rel) < 2 * one_ref) {
      delete this;
    }
  }

  // Relaxed: read only by a sole holder, after the acquire load in `is_sole_holder`, or as a hint.
  [[nodiscard]] Error read_failure() noexcept {
    was_failure_read_.store(true, std::memory_order_relaxed);
    if (!is_read_by_proxy_) failure.detail_mark_seen();
    return failure;
  }
  /// For a reader that only passes the outcome on. The error counts as seen when the program gets it from there.
  void read_by_proxy() noexcept { is_read_by_proxy_ = true; }
  [[nodiscard]] bool was_failure_read() const noexcept { return was_failure_read_.load(std::memory_order_relaxed); }
  [[nodiscard]] bool is_sole_holder() const noexcept { return word_.load(std::memory_order_acquire) < 2 * one_ref; }

  Error failure;

 protected:
  /// Makes the outcome visible and gives up the producer's reference: `this` may be gone on return.
  void publish() noexcept {
    // Release publishes the outcome to `ready`; acquire sees `continuation_` from `attach`.
    const std::uint32_t before = word_.fetch_sub(one_ref - is_ready, std::memory_order_acq_rel);
    if (before != 2 * one_ref) notify(before);
  }

 private:
  static constexpr std::uint32_t is_ready = 1, has_continuation = 2, has_sleeper = 4, one_ref = 8;
  void sleep_until(Clock::time_point deadline);
  void notify(std::uint32_t before) noexcept;

  std::atomic<std::uint32_t> word_{2 * one_ref};
  std::atomic<bool> was_failure_read_{false};
  bool is_read_by_proxy_ = false;
  Continuation* continuation_ = nullptr;
};

template <class T>
class State : public StateBase {
 public:
  /// Exactly one of these is called, once.
  void succeed(Stored<T> outcome = {}) noexcept {
    value.emplace(std::move(outcome));
    publish();
  }
  void fail(Error error) noexcept {
    failure = std::move(error);
    publish();
  }

  std::optional<Stored<T>> value;
};

/// Follows the future that a coroutine awaits, so that cancelling and waiting reach through to it.
class Relay {
 public:
  void follow(StateBase* awaited);
  void interrupt(Errc reason, Clock::time_point when);
  Executor* driver() noexcept;

 private:
  Ref<StateBase> awaited() noexcept;
  void lock() noexcept;
  void unlock() noexcept;

  std::atomic<bool> locked_{false};
  Errc reason_ = Errc::cancelled;
  Clock::time_point when_ = Clock::time_point::max();
  StateBase* awaited_ = nullptr;
};

/// A state that has failed already, with one reference.
template <class T>
State<T>* failed_state(Error error) {
  struct Failed final : State<T> {
    void interrupt(Errc /*reason*/, Clock::time_point /*when*/) override {}
    Executor* driver() noexcept override { return nullptr; }
  };
  auto* state = new Failed;
  state->fail(error ? std::move(error) : Error{Errc::invalid_argument, "a future was made from an empty error"});
  return state;
}

Error empty_future_error();

/// Makes the ready future of a put or a read that has finished inside its call.
struct MovedInCall {
  std::uint32_t bytes = 0;
};

}  // namespace weft::detail
