// What lets a Future be awaited, be returned by a coroutine, and be chained. Not part of the API.
#pragma once

#include <weft/future.hpp>

#include <functional>

namespace weft::detail {

template <class T>
class CoroutineState final : public State<T> {
 public:
  void interrupt(Errc reason, Clock::time_point when) override { relay_.interrupt(reason, when); }
  Executor* driver() noexcept override { return relay_.driver(); }
  Relay* relay() noexcept override { return &relay_; }

 private:
  Relay relay_;
};

template <class T>
class PromiseBase : public Pooled, Immovable {
 public:
  PromiseBase() = default;
  /// Runs after the coroutine's locals are gone, so that whoever waits finds them released.
  ~PromiseBase() {
    if (value_) {
      state_->succeed(std::move(*value_));
    } else {
      state_->fail(std::move(failure_));
    }
  }

  Future<T> get_return_object() { return Future<T>{state_}; }
  std::suspend_never initial_suspend() noexcept { return {}; }
  std::suspend_never final_suspend() noexcept { return {}; }
  void unhandled_exception() {
    value_.reset();
    failure_ = Error::from_current_exception();
  }
  Relay& relay() noexcept { return *state_->relay(); }

 protected:
  std::optional<Stored<T>> value_;

 private:
  CoroutineState<T>* state_ = new CoroutineState<T>;
  Error failure_;
};

template <class T>
class Promise : public PromiseBase<T> {
 public:
  void return_value(T value) { this->value_.emplace(std::move(value)); }
};

template <>
class Promise<void> : public PromiseBase<void> {
 public:
  void return_void() { value_.emplace(); }
};

template <class T, bool Throws>
class Awaiter final : Continuation {
 public:
  explicit Awaiter(Future<T>&& future, bool is_own_code = false) : future_(std::move(future)) {
    runs_anywhere = is_own_code;
  }

  [[nodiscard]] bool await_ready() const noexcept { return future_.ready(); }
  template <class AnyPromise>
  bool await_suspend(std::coroutine_handle<AnyPromise> coroutine) {
    coroutine_ = coroutine;
    if constexpr (requires {
                    { coroutine.promise().relay() } -> std::same_as<Relay&>;
                  }) {
      relay_ = &coroutine.promise().relay();
      relay_->follow(future_.detail_state());
    }
    return future_.detail_state()->attach(*this);
  }
  auto await_resume() {
    if (relay_ != nullptr) relay_->follow(nullptr);
    if constexpr (Throws) {
      return future_.get();
    } else {
      return future_.result();
    }
  }

 private:
  void resume() noexcept override { coroutine_.resume(); }

  Future<T> future_;
  std::coroutine_handle<> coroutine_;
  Relay* relay_ = nullptr;
};

/// `co_await` for a coroutine that `runs_anywhere` from there on, if all of that `is_own_code`.
template <class T>
Awaiter<T, true> anywhere(Future<T>&& future, bool is_own_code = true) {
  return Awaiter<T, true>{std::move(future), is_own_code};
}

/// The same for a function that is given to `then`.
template <class Function>
struct Anywhere : Function {
  explicit Anywhere(Function function) : Function(std::move(function)) {}
};
template <class Function>
inline constexpr bool is_anywhere = false;
template <class Function>
inline constexpr bool is_anywhere<Anywhere<Function>> = true;

/// For a future that outlasts the `co_await`. One that is ready is taken where it lies.
template <class T>
class NamedAwaiter {
 public:
  explicit NamedAwaiter(Future<T>& future) noexcept : future_(future) {}

  [[nodiscard]] bool await_ready() const noexcept { return future_.ready(); }
  template <class AnyPromise>
  bool await_suspend(std::coroutine_handle<AnyPromise> coroutine) {
    return waiting_.emplace(std::move(future_)).await_suspend(coroutine);
  }
  [[gnu::always_inline]] T await_resume() { return waiting_ ? waiting_->await_resume() : future_.get(); }

 private:
  Future<T>& future_;
  std::optional<Awaiter<T, true>> waiting_;
};

template <class T>
struct Unwrapped : std::type_identity<T> {};
template <class T>
struct Unwrapped<Future<T>> : std::type_identity<T> {};

/// The coroutine behind `Future::then`.
template <class T, class Function>
struct Chain {
  static auto call(Function& function, Result<T>& result) {
    if constexpr (std::invocable<Function&, Result<T>>) {
      return function(std::move(result));
    } else if constexpr (std::is_void_v<T>) {
      std::move(result).value();
      return function();
    } else {
      return function(std::move(*result));  // It lives on while a returned future is awaited.
    }
  }
  using Returned = decltype(call(std::declval<Function&>(), std::declval<Result<T>&>()));
  using Value = typename Unwrapped<Returned>::type;

  static Future<Value> run(Future<T> input, Function function) {
    Result<T> result = co_await Awaiter<T, false>(std::move(input), is_anywhere<Function>);
    if constexpr (std::is_same_v<Returned, Value>) {
      co_return call(function, result);
    } else {
      co_return co_await call(function, result);
    }
  }
};

/// The coroutine behind `Future::timing`.
template <class T>
Future<Timing> timing_of(Future<T> transfer) {
  const Ref<StateBase> state{transfer.detail_state()};
  co_await anywhere(std::move(transfer));
  const std::optional<Timing> timing = state ? state->timing() : std::nullopt;
  if (!timing) Error{Errc::invalid_argument, "timing: the future is not that of a put or a read"}.raise();
  co_return *timing;
}

}  // namespace weft::detail

template <class T>
weft::Future<weft::Timing> weft::Future<T>::timing()
  requires std::is_void_v<T>
{
  if (detail::StateBase* shared = detail_state()) shared->read_by_proxy();
  if (holds_ != own_value || moved_.bytes == 0) return detail::timing_of(std::move(*this));
  take_value();
  return Future<Timing>{std::in_place, Timing{.bytes = moved_.bytes}};
}
