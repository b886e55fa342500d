// An operation as Python sees it.
#pragma once

#include <weft/cuda.hpp>

#include <atomic>
#include <variant>

#include "queue.hpp"

namespace weft::python {

using Clock = std::chrono::steady_clock;

/// The end of a put or a read. The bindings keep their own time, which also covers the wait for a stream.
struct Transferred {
  std::uint64_t bytes;
  Clock::time_point finished_at;
};

/// What an operation came to. Its worker's thread fills it in, so it holds nothing of Python's.
class Outcome {
 public:
  using Value = std::variant<std::monostate, Transferred, std::uint64_t, Endpoint, Message, OwnedMessage,
                             std::optional<Message>, Claim, Note>;

  template <class T>
  void finish(Result<T> result) {
    if constexpr (std::is_same_v<T, Timing>) {
      if (result) value.emplace<Transferred>(Transferred{result->bytes, Clock::now()});
    } else {
      if (result) value.emplace<typename std::remove_reference_t<decltype(*result)>>(std::move(*result));
    }
    error = result.failure();
    publish();
  }
  // Acquire: sees `value` and `error` as they were before the release in `publish`.
  [[nodiscard]] bool is_finished() const noexcept { return is_finished_.load(std::memory_order_acquire); }
  /// Holds `subscription` until the operation has finished.
  void hold(std::shared_ptr<Subscription> subscription);
  void hold(StreamHold stream);

  Value value;
  Error error;
  /// Its place among all that were posted.
  std::uint64_t serial = 0;

 private:
  void publish();

  std::atomic<bool> is_finished_{false};
  std::mutex mutex_;
  std::vector<std::shared_ptr<Subscription>> subscriptions_;
  std::vector<StreamHold> streams_;
};

/// The outcomes of an endpoint's puts, reads and atomics that nobody has looked at. The library cannot tell which those
/// are, since the bindings read every outcome, so a flush learns of their failures here.
class Unseen {
 public:
  void add(std::shared_ptr<Outcome> outcome);
  /// For a flush that has succeeded.
  Error failure(const Outcome& flush);
  Error take_failure(const Outcome& flush);

 private:
  void sift();

  std::vector<std::shared_ptr<Outcome>> undecided_;
  std::size_t sift_at_ = 0;
  Error first_;
};

/// Notices a program that does nothing but poll. On a core that it shares with its worker, it would keep that from
/// working for milliseconds. So once in each round of its loop, a poll waits for a moment, and gives the worker a turn.
/// Use it with the GIL held.
class Polled {
 public:
  /// For a poll that has found `future` unfinished. Says whether it is ready now.
  template <class T>
  bool try_harder(Future<T>& future) {
    if (!has_come_round()) return false;
    const bool is_ready = future.wait_for(std::chrono::microseconds{5});
    start_round();
    return is_ready;
  }

 private:
  bool has_come_round() noexcept;
  void start_round() noexcept;

  std::uint64_t round_ = 0;
};

/// What an operation has to do with its future being dropped.
enum class Role : std::uint8_t {
  plain,      ///< It goes on.
  one_sided,  ///< It goes on, and the next flush reports its failure.
  flush,      ///< It goes on. It reports those failures.
  wait,       ///< It only waits for a value, so it is cancelled, and takes nothing that a later call should get.
};

/// `weft.Future`. Unlike a C++ one, it gives its outcome any number of times, to any number of threads.
class PyFuture {
 public:
  /// `owner` is the `Worker` or `Endpoint` that started it, if any. `keep` is held until it has finished.
  /// Throws the error of an operation that was refused for its arguments.
  template <class T>
  PyFuture(Future<T> future, nb::object owner, Role role = Role::plain, Keep keep = {})
      : owner_(std::move(owner)), keep_(std::move(keep)), role_(role) {
    outcome_->serial = ++latest_serial;
    if (detail::StateBase* state = future.detail_state()) state->read_by_proxy();
    if (future.ready()) {
      outcome_->finish(future.result());
      raise_if_misused();
    } else {
      finished_ =
          future.then(detail::Anywhere{[outcome = outcome_](Result<T> result) { outcome->finish(std::move(result)); }});
    }
  }
  PyFuture(PyFuture&&) noexcept = default;
  PyFuture& operator=(PyFuture&&) = delete;
  ~PyFuture();

  bool done(double seconds = 0);
  /// `done` for the program, which may be calling it in a loop.
  bool poll(double seconds);
  nb::object wait(std::optional<double> seconds);
  nb::object error();
  /// `error`, unless the program has had it.
  nb::object unseen_error();
  nb::object timing();
  /// Waits for a put or a read.
  Transferred transferred();
  /// For an operation on an endpoint that was dead already, which should be done when its call returns. The worker
  /// needs one turn to count it and word the error.
  void await_verdict();
  /// Unlike `done`, it never gives up the GIL.
  [[nodiscard]] bool has_finished() const noexcept { return outcome_->is_finished(); }
  /// After `done`.
  [[nodiscard]] bool has_succeeded() const noexcept { return !error_; }
  /// Makes it the future of a put or a read.
  PyFuture timed_from(Clock::time_point called_at) && {
    called_at_ = called_at;
    return std::move(*this);
  }
  /// Makes it the future of an operation that has joined its endpoint's line.
  PyFuture with_ticket(std::uint64_t ticket) && {
    ticket_ = ticket;
    return std::move(*this);
  }
  void cancel() { own().cancel(); }
  void set_timeout(double seconds) { own().timeout(seconds_of(seconds)); }
  void hold_up(nb::handle stream, double limit_seconds);
  /// `queue` gives `listener` back when the operation has finished.
  void notify(Queue& queue, nb::object listener);
  /// `what` is what would wait for ever.
  void refuse_if_undriven(const char* what = "await") const;

 private:
  Future<void>& own();
  void raise_if_misused() const;
  void settle();
  void mark_seen();
  void warn_if_it_fails();

  static inline constinit std::uint64_t latest_serial = 0;  // The GIL guards it.
  std::shared_ptr<Outcome> outcome_ = std::make_shared<Outcome>();
  /// Its outcome is never taken, and so it stays good for waiting and cancelling.
  Future<void> finished_;
  nb::object owner_;
  Keep keep_;
  Role role_;
  bool is_settled_ = false;
  bool is_seen_ = false;
  bool holds_stream_ = false;
  std::optional<Clock::time_point> called_at_;
  std::optional<std::uint64_t> ticket_;
  Error error_;
  nb::object value_;
  Polled polled_;
  Birth birth_;
};

void bind_future(nb::module_& module);

}  // namespace weft::python
