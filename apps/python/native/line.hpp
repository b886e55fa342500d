// Operations that wait for a CUDA stream before they start, and those posted behind them, which must not overtake.
#pragma once

#include <weft/detail/steady_condition.hpp>
#include <weft/future.hpp>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>

namespace weft::python {

/// Any thread may call, but only one at a time, the one with the GIL, joins the line.
class Line : public std::enable_shared_from_this<Line> {
 public:
  /// A note on no bytes vouches for earlier transfers. The library cannot know of one that failed before it started.
  enum class Part : std::uint8_t { other, transfer, bare_note };

  /// Whether such an operation may start without joining.
  [[nodiscard]] bool is_open_to(Part part) const;
  /// What the next to join will get.
  [[nodiscard]] std::uint64_t next_ticket() const noexcept { return next_ticket_; }
  /// The program has seen that operation's error, so it no longer counts against notes that are posted from now on.
  void forgive(std::uint64_t ticket);

  /// Calls `start` when `gate` has completed and all before it in `line` have started or left. It leaves at once if
  /// `gate` fails, or if it is cancelled or times out.
  template <class T>
  static Future<T> join(std::shared_ptr<Line> line, Part part, Future<void> gate, std::function<Future<T>()> start) {
    const std::uint64_t ticket = line->next_ticket_++;
    Result<void> opened = co_await gate.as_result();
    if (opened) opened = co_await line->turn_of(ticket).as_result();
    const Error obstacle = opened && part == Part::bare_note ? line->failure_before(ticket) : opened.failure();
    Result<Future<T>> started = obstacle ? obstacle : attempt(start);
    line->leave(ticket, !opened && part == Part::bare_note ? Part::other : part, obstacle);
    if (detail::StateBase* state = started ? started->detail_state() : nullptr) state->read_by_proxy();
    co_return co_await std::move(*started);
  }

 private:
  class Turn;
  struct Failure {
    Error error;
    bool is_of_note = false;
    std::uint64_t forgiven_from = UINT64_MAX;  // The first ticket that it does not count against.
  };

  Future<void> turn_of(std::uint64_t ticket);
  Error failure_before(std::uint64_t ticket);
  void leave(std::uint64_t ticket, Part part, const Error& obstacle);
  void give_up(std::uint64_t ticket, Errc reason, detail::Clock::time_point when);
  void keep_time();

  std::uint64_t next_ticket_ = 0;
  std::atomic<std::uint64_t> serving_{0};
  mutable std::mutex mutex_;
  std::map<std::uint64_t, Turn*> waiting_;
  std::set<std::uint64_t> left_early_;
  std::map<std::uint64_t, Failure> failures_;
  bool is_resuming_ = false;

  // Those who wait here are unknown to the worker, so their deadlines need a thread, which ends when it is idle.
  std::multimap<detail::Clock::time_point, std::pair<std::uint64_t, Errc>> deadlines_;
  detail::SteadyCondition earlier_deadline_;
  bool has_timekeeper_ = false;
};

}  // namespace weft::python
