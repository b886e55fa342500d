// The outcome of an asynchronous operation, and the ways to wait for it.
#pragma once

#include <weft/detail/future_state.hpp>

#include <array>
#include <concepts>
#include <coroutine>
#include <memory>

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

// GCC loses track of whether the union holds a value, and would warn of it in users' code.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

/// Completes exactly once: with a value or an error. After that Weft never touches the operation's buffers.
///
/// Ownership: move-only. Dropping a future neither cancels its operation nor leaks. `get`, `result`, `then`,
///            `timing` and `co_await` take the outcome and leave the future empty.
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
  constexpr Future() noexcept {}  // NOLINT(modernize-use-equals-default): the union forbids it.
  /// A future that is ready, and holds no shared state.
  explicit Future(std::in_place_t /*ready*/, detail::Stored<T> value = {})
      : holds_(own_value), value_(std::move(value)) {}
  /// A future that has failed.
  explicit Future(Error failure) : Future(detail::failed_state<T>(std::move(failure))) {}
  explicit Future(detail::State<T>* adopted) noexcept : holds_(reinterpret_cast<std::uintptr_t>(adopted)) {}
  explicit Future(detail::MovedInCall moved) noexcept
    requires std::is_void_v<T>
      : holds_(own_value), value_(), moved_(moved) {}

  Future(Future&& other) noexcept { take_over(other); }
  Future& operator=(Future&& other) noexcept {
    if (this == &other) return *this;
    if (holds_ == nothing) [[likely]] {
      take_over(other);
    } else {
      replace_by(other);
    }
    return *this;
  }
  ~Future() { clear(); }

  [[nodiscard]] bool valid() const noexcept { return holds_ != nothing; }
  /// True if taking the outcome would not block. Drives no worker.
  [[nodiscard]] bool ready() const noexcept { return holds_ <= own_value || state()->ready(); }

  /// Waits, then returns the value or throws `weft::Exception`.
  [[gnu::always_inline]] T get() {
    if (holds_ != own_value) return get_from_state();
    return static_cast<T>(take_value());
  }

  /// Waits, then returns the value or the error.
  Result<T> result() {
    if (holds_ == own_value) return take_value();
    const detail::Ref<detail::State<T>> finished = take_state();
    if (!finished || !finished->value) return failure_of(finished.get());
    return std::move(*finished->value);
  }

  /// Waits at most `duration`, and says whether the future is ready. The operation goes on either way.
  template <class Rep, class Period>
  bool wait_for(std::chrono::duration<Rep, Period> duration) {
    return ready() || state()->wait_until(detail::time_after(duration));
  }

  /// Asks the operation to stop. It then fails with `Errc::cancelled` once nothing can touch its buffers, unless it
  /// finished first. For a coroutine, this cancels what it awaits now and later.
  void cancel() {
    if (!ready()) state()->interrupt(Errc::cancelled, {});
  }

  /// Sets a deadline: like `cancel()` after `duration`, with `Errc::timed_out`. The earliest deadline holds.
  template <class Rep, class Period>
  Future& timeout(std::chrono::duration<Rep, Period> duration) & {
    if (!ready()) state()->interrupt(Errc::timed_out, detail::time_after(duration));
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

  /// For the future of a put or a read: takes it, as `then` does, and returns a future of its bytes and its time.
  /// It does not matter how late this is called. For any other operation the result is `Errc::invalid_argument`.
  Future<Timing> timing()
    requires std::is_void_v<T>;

  /// `co_await future` gives the value or throws; `co_await future.as_result()` gives a `Result<T>`.
  detail::Awaiter<T, true> operator co_await() && { return detail::Awaiter<T, true>{std::move(*this)}; }
  detail::NamedAwaiter<T> operator co_await() & { return detail::NamedAwaiter<T>{*this}; }
  detail::Awaiter<T, false> as_result() { return detail::Awaiter<T, false>{std::move(*this)}; }

  /// The shared state, if there is one. Not part of the API.
  [[nodiscard]] detail::State<T>* detail_state() const noexcept { return holds_ > own_value ? state() : nullptr; }

 private:
  /// Any other value of `holds_` is the address of a shared state. One word says all, so each call makes one test.
  static constexpr std::uintptr_t nothing = 0, own_value = 1;

  [[nodiscard]] detail::State<T>* state() const noexcept {
    return reinterpret_cast<detail::State<T>*>(holds_);  // NOLINT(performance-no-int-to-ptr)
  }

  /// This one is empty.
  void take_over(Future& other) noexcept {
    const std::uintptr_t held = other.holds_;
    if (held == own_value) {
      std::construct_at(std::addressof(value_), std::move(other.value_));
      std::destroy_at(std::addressof(other.value_));
      moved_ = other.moved_;
    }
    holds_ = held;
    other.holds_ = nothing;
  }
  void replace_by(Future& other) noexcept {
    const Future old{std::move(*this)};  // It may be what keeps `other` alive.
    take_over(other);
  }
  void clear() noexcept {
    if (holds_ == own_value) std::destroy_at(std::addressof(value_));
    if (holds_ > own_value) state()->release();
  }

  // These leave the future empty.
  detail::Stored<T> take_value() {
    detail::Stored<T> taken = std::move(value_);
    std::destroy_at(std::addressof(value_));
    holds_ = nothing;
    return taken;
  }
  /// Waits for it first.
  detail::Ref<detail::State<T>> take_state() {
    if (!ready()) state()->wait_until(detail::Clock::time_point::max());
    detail::State<T>* finished = detail_state();
    holds_ = nothing;
    return detail::Ref<detail::State<T>>::adopt(finished);
  }

  T get_from_state() {
    const detail::Ref<detail::State<T>> finished = take_state();
    if (!finished || !finished->value) failure_of(finished.get()).raise();
    return static_cast<T>(std::move(*finished->value));
  }
  static Error failure_of(detail::State<T>* finished) {
    return finished != nullptr ? finished->read_failure() : detail::empty_future_error();
  }

  std::uintptr_t holds_ = nothing;
  union {
    std::array<char, sizeof(detail::Stored<T>)> no_value_{};  // Set, or GCC would warn of the value in users' code.
    detail::Stored<T> value_;
  };
  // It lies in the padding of a `Future<void>`, and takes no room in any other.
  [[no_unique_address]] std::conditional_t<std::is_void_v<T>, detail::MovedInCall, std::monostate> moved_{};
};

#pragma GCC diagnostic pop

}  // namespace weft

#include <weft/detail/coroutine.hpp>
