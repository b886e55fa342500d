// The outcome of an asynchronous operation, and the ways to wait for it.
#pragma once

#include <weft/detail/future_state.hpp>

#include <concepts>
#include <coroutine>

namespace weft {

template <class T = void>
class Future;

namespace detail {
template <class T, bool Throws>
class Awaiter;
template <class T>
class NamedAwaiter;
template <class T>
class Promise;
template <class T, class Function>
struct Chain;
}  // namespace detail

// GCC loses track of whether the optional holds a value, and would warn of it in users' code.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

/// Completes exactly once: with a value or an error. After that Weft never touches the operation's buffers.
///
/// Ownership: move-only. Dropping a future neither cancels its operation nor leaks. `get`, `result`, `then` and
///            `co_await` take the outcome and leave the future empty.
/// Threading: one thread at a time uses a future, and it may be any thread. Waiting drives inline workers.
///            Continuations and coroutines resume on the thread that drives the worker, or at once if it is ready.
///
/// A function that returns a `Future` may be a coroutine. It starts at once, and what it throws becomes its error.
template <class T>
class Future {
 public:
  using value_type = T;
  using promise_type = detail::Promise<T>;

  /// An empty future: `valid()` is false, and waiting on it gives `Errc::invalid_argument`.
  Future() = default;
  /// A future that is ready, and holds no shared state.
  explicit Future(std::in_place_t /*ready*/, detail::Stored<T> value = {}) : value_(std::move(value)) {}
  /// A future that has failed.
  explicit Future(Error failure) : Future(detail::failed_state<T>(std::move(failure))) {}
  explicit Future(detail::State<T>* adopted) noexcept : state_(detail::Ref<detail::State<T>>::adopt(adopted)) {}

  Future(Future&& other) noexcept : state_(std::move(other.state_)) { take_value(other.value_); }
  Future& operator=(Future&& other) noexcept {
    if (this == &other) return *this;
    state_ = std::move(other.state_);
    value_.reset();
    take_value(other.value_);
    return *this;
  }
  ~Future() = default;

  [[nodiscard]] bool valid() const noexcept { return value_ || state_; }
  /// True if taking the outcome would not block. Drives no worker.
  [[nodiscard]] bool ready() const noexcept { return !state_ || state_->ready(); }

  /// Waits, then returns the value or throws `weft::Exception`.
  [[gnu::always_inline]] T get() {
    if (!value_) return get_from_state();
    const Emptier emptier{*this};
    return static_cast<T>(std::move(*value_));
  }

  /// Waits, then returns the value or the error.
  Result<T> result() {
    if (state_ && !state_->ready()) state_->wait_until(detail::Clock::time_point::max());
    const Emptier emptier{*this};
    auto& value = state_ ? state_->value : value_;
    if (!value) return failure();
    return std::move(*value);
  }

  /// Waits at most `duration`, and says whether the future is ready. The operation goes on either way.
  template <class Rep, class Period>
  bool wait_for(std::chrono::duration<Rep, Period> duration) {
    return ready() || state_->wait_until(detail::time_after(duration));
  }

  /// Asks the operation to stop. It then fails with `Errc::cancelled` once nothing can touch its buffers, unless it
  /// finished first. For a coroutine, this cancels what it awaits now and later.
  void cancel() {
    if (!ready()) state_->interrupt(Errc::cancelled, {});
  }

  /// Sets a deadline: like `cancel()` after `duration`, with `Errc::timed_out`. The earliest deadline holds.
  template <class Rep, class Period>
  Future& timeout(std::chrono::duration<Rep, Period> duration) & {
    if (!ready()) state_->interrupt(Errc::timed_out, detail::time_after(duration));
    return *this;
  }
  template <class Rep, class Period>
  Future timeout(std::chrono::duration<Rep, Period> duration) && {
    return std::move(timeout(duration));
  }

  /// Calls `function` on completion, and returns a future of what it returns (a returned future is awaited).
  /// A function that takes a `Result<T>` always runs. One that takes the value is skipped by an error, which passes on.
  template <class Function>
  auto then(Function function) {
    return detail::Chain<T, Function>::run(std::move(*this), std::move(function));
  }

  /// `co_await future` gives the value or throws; `co_await future.as_result()` gives a `Result<T>`.
  detail::Awaiter<T, true> operator co_await() && { return detail::Awaiter<T, true>{std::move(*this)}; }
  detail::NamedAwaiter<T> operator co_await() & { return detail::NamedAwaiter<T>{*this}; }
  detail::Awaiter<T, false> as_result() { return detail::Awaiter<T, false>{std::move(*this)}; }

  /// The shared state, if there is one. Not part of the API.
  [[nodiscard]] detail::State<T>* detail_state() const noexcept { return state_.get(); }

 private:
  /// Empties the future once its outcome has been moved out.
  struct Emptier {
    Future& future;
    ~Emptier() {
      future.state_ = {};
      future.value_.reset();
    }
  };

  T get_from_state() {
    if (state_ && !state_->ready()) state_->wait_until(detail::Clock::time_point::max());
    const Emptier emptier{*this};
    if (!state_ || !state_->value) failure().raise();
    return static_cast<T>(std::move(*state_->value));
  }

  [[nodiscard]] Error failure() const { return state_ ? state_->read_failure() : detail::empty_future_error(); }

  /// Not the optional's own move: that loads in one piece what was just stored in several, which stalls the processor.
  void take_value(std::optional<detail::Stored<T>>& other) noexcept {
    if (other) value_.emplace(std::move(*other));
    other.reset();
  }

  detail::Ref<detail::State<T>> state_;
  std::optional<detail::Stored<T>> value_;
};

#pragma GCC diagnostic pop

}  // namespace weft

#include <weft/detail/coroutine.hpp>
