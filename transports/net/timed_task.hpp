// Set-up work that waits for the network, written as a coroutine that its owner can end at any moment.
#pragma once

#include <coroutine>
#include <functional>

#include "engine/runtime/event_loop.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {

/// The return type of such a coroutine. It reports failure by throwing.
class Coroutine {
 public:
  struct promise_type {  // NOLINT(readability-identifier-naming)
    Coroutine get_return_object() { return Coroutine{std::coroutine_handle<promise_type>::from_promise(*this)}; }
    static std::suspend_always initial_suspend() noexcept { return {}; }
    [[nodiscard]] std::suspend_always final_suspend() const noexcept {
      loop->defer(*on_end);
      return {};
    }
    void return_void() noexcept {}
    void unhandled_exception() { failure = Error::from_current_exception(); }

    EventLoop* loop = nullptr;
    Deferred* on_end = nullptr;
    Error failure;
  };

  Coroutine(Coroutine&& other) noexcept : coroutine_(std::exchange(other.coroutine_, {})) {}
  Coroutine& operator=(Coroutine&&) = delete;
  ~Coroutine() {
    if (coroutine_) coroutine_.destroy();
  }

 private:
  friend class TimedTask;
  explicit Coroutine(std::coroutine_handle<promise_type> coroutine) noexcept : coroutine_(coroutine) {}
  std::coroutine_handle<promise_type> coroutine_;
};

/// Runs a coroutine within a time limit. Destroying the task destroys the coroutine wherever it is suspended.
class TimedTask : Immovable {
 public:
  /// `on_end` is called once, from the loop, with the failure if there was one. It must destroy the task.
  TimedTask(EventLoop& loop, Coroutine body, std::chrono::nanoseconds limit, std::function<void(Error)> on_end)
      : body_(std::move(body)), limit_(limit), on_end_(std::move(on_end)) {
    body_.coroutine_.promise().loop = &loop;
    body_.coroutine_.promise().on_end = &ended_;
    loop.set(timer_, limit);
    body_.coroutine_.resume();
  }

 private:
  void end() {
    Error failure = body_.coroutine_.promise().failure;
    if (!body_.coroutine_.done()) {
      failure =
          make_error(Errc::timed_out, "no answer within ", limit_.count() / 1'000'000, " ms (WEFT_CONNECT_TIMEOUT)");
    }
    std::exchange(on_end_, nullptr)(std::move(failure));
  }

  Coroutine body_;
  std::chrono::nanoseconds limit_;
  std::function<void(Error)> on_end_;
  Deferred ended_{Callback::to<&TimedTask::end>(this)};
  Timer timer_{Callback::to<&TimedTask::end>(this)};
};

}  // namespace weft::detail
