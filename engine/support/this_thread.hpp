// What Weft keeps for each thread: a small number, and the continuations that wait for it to leave protocol code.
#pragma once

#include <weft/detail/future_state.hpp>

namespace weft::detail {

class ThisThread {
 public:
  static constexpr std::uint32_t max_threads = 65536;

  /// Unique among living threads, and never 0. An exited thread's number is given out again.
  static std::uint32_t number() { return state.number != 0 ? state.number : take_number(); }

  /// Between `hold` and `unhold` the thread is inside a worker, whose state may be half-changed, so continuations wait.
  static void hold() noexcept { ++state.holds; }
  static void unhold() noexcept {
    --state.holds;
    if (state.first != nullptr && !state.running) [[unlikely]]
      run_continuations();
  }
  static bool is_held() noexcept { return state.holds != 0; }
  static bool is_resuming() noexcept { return state.running; }
  static bool is_busy() noexcept { return is_held() || is_resuming(); }
  /// Whether it is inside a threaded worker, in place of that worker's thread.
  static bool& is_borrowing() noexcept { return state.is_borrowing; }
  static bool has_continuations() noexcept { return state.first != nullptr; }

  /// Resumes `continuation` as soon as that is safe. A chain of any length uses no more stack than one link.
  static void schedule(Continuation& continuation) noexcept;
  /// Runs the queue unless held, also from inside a continuation that blocks. Says whether it held any.
  [[gnu::noinline]] static bool run_continuations() noexcept;

  /// For a borrower: runs the queue up to the first that needs the worker's thread, and takes the rest out for that
  /// thread's `schedule_all`.
  [[gnu::noinline]] static Continuation* run_or_take_continuations() noexcept;
  static void schedule_all(Continuation* first) noexcept;

  /// Until then, this thread's waits do not sleep: it has started something whose end is due sooner than a wake-up
  /// pays.
  static Clock::time_point& spins_until() noexcept { return state.spins_until; }

  /// What a mailbox last looked up for this thread's number, which saves doing it again.
  struct Memo {
    const void* mailbox;
    void* producer;
  };
  static Memo& memo() noexcept { return state.memo; }

 private:
  struct State {
    Memo memo;
    std::uint32_t number;
    std::uint32_t holds;
    bool running;
    bool is_borrowing;
    Continuation* first;
    Continuation* last;
    Clock::time_point spins_until;
  };
  static std::uint32_t take_number();
  [[gnu::tls_model("initial-exec")]] static inline constinit thread_local State state{};
};

/// Calls `function` as a continuation: at once, or when this thread has left protocol code.
template <class Function>
void when_safe(Function function) {
  struct Call final : Continuation, Pooled {
    explicit Call(Function&& body) : function(std::move(body)) {}
    void resume() noexcept override {
      function();
      delete this;
    }
    Function function;
  };
  if (!ThisThread::is_held()) return function();
  ThisThread::schedule(*new Call{std::move(function)});
}

}  // namespace weft::detail
