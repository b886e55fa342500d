// Operations that wait for a CUDA stream before they start, and those posted behind them, which must not overtake.
#pragma once

#include <weft/future.hpp>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

namespace weft::python {

/// Any thread may call, but only one at a time, the one with the GIL, joins the line.
class Line {
 public:
  // Acquire: whoever finds it empty posts after those who have left, with the release in `leave`.
  [[nodiscard]] bool is_empty() const noexcept { return serving_.load(std::memory_order_acquire) == next_ticket_; }

  /// Calls `start` when `gate` has completed and all before it in `line` have started. If `gate` fails, this does too.
  template <class T>
  static Future<T> join(std::shared_ptr<Line> line, Future<void> gate, std::function<Future<T>()> start) {
    Turn turn{*line, line->next_ticket_++};
    const Result<void> opened = co_await gate.as_result();
    co_await turn;
    Result<Future<T>> started = opened ? attempt(start) : opened.failure();
    line->leave();
    if (detail::StateBase* state = started ? started->detail_state() : nullptr) state->read_by_proxy();
    co_return co_await std::move(*started);
  }

 private:
  struct Turn {
    Line& line;
    std::uint64_t ticket;

    [[nodiscard]] static bool await_ready() noexcept { return false; }
    [[nodiscard]] bool await_suspend(std::coroutine_handle<> coroutine) const {
      const std::scoped_lock lock{line.mutex_};
      return line.serving_ != ticket && line.waiting_.emplace(ticket, coroutine).second;
    }
    static void await_resume() noexcept {}
  };

  /// The first to leave resumes the others in a loop, so that a long line needs no deep stack.
  void leave() {
    std::unique_lock lock{mutex_};
    serving_.fetch_add(1, std::memory_order_release);
    if (std::exchange(is_resuming_, true)) return;
    while (const auto next = waiting_.extract(serving_)) {
      lock.unlock();
      next.mapped().resume();
      lock.lock();
    }
    is_resuming_ = false;
  }

  std::uint64_t next_ticket_ = 0;
  std::atomic<std::uint64_t> serving_{0};
  std::mutex mutex_;
  std::map<std::uint64_t, std::coroutine_handle<>> waiting_;
  bool is_resuming_ = false;
};

}  // namespace weft::python
