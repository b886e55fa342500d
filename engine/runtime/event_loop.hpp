// The event loop of one worker: it spins over the pollers that are awake, and sleeps in Asio when none has work.
//
// A poller is awake, armed or parked. An idle one is armed (asked to arrange a wake-up), and once that wake-up is
// certain it is parked: not called again until something activates it. Senders do not fence between publishing and
// looking at the armed flag, so just after arming each side may miss the other. The loop closes that gap at the
// sleeper's cost: it polls on for a microsecond, and once more after a millisecond, when any store has long landed.
#pragma once

#include <weft/detail/future_state.hpp>

#include <boost/intrusive/set.hpp>
#include <functional>
#include <memory>
#include <vector>

#include "engine/support/containers.hpp"
#include "engine/support/system.hpp"

namespace weft::detail {

class EventLoop;
class TimeShare;

class Poller : Immovable {
 public:
  enum class WakeUp : std::uint8_t { certain, racy };

  /// Does a bounded amount of work, and says whether there was any.
  virtual bool poll() = 0;
  /// Arranges for `activate` to be called when there is work.
  virtual WakeUp arm() = 0;
  virtual void disarm() {}

 protected:
  explicit Poller(EventLoop& loop) noexcept : loop_(loop) {}
  ~Poller() { park(); }

  [[nodiscard]] EventLoop& loop() const noexcept { return loop_; }
  /// Has the loop poll this from now on.
  void activate() {
    worked_ = true;
    if (state_ != State::awake) wake();
  }
  /// Takes this out of the loop, without arming it.
  void park() noexcept;

 private:
  friend EventLoop;
  enum class State : std::uint8_t { parked, armed, awake };
  [[gnu::noinline]] void wake();
  void go_idle(Clock::time_point now);

  EventLoop& loop_;
  State state_ = State::parked;
  bool worked_ = false;
  std::size_t index_ = 0;
  Clock::time_point since_;
};

/// A member function with its object: what a timer, a deferred call or a watch calls.
class Callback {
 public:
  template <auto Method, class Object>
  static Callback to(Object* object) noexcept {
    return {object, [](void* self) { (static_cast<Object*>(self)->*Method)(); }};
  }
  void operator()() const { function_(object_); }

 private:
  Callback(void* object, void (*function)(void*)) noexcept : object_(object), function_(function) {}
  void* object_;
  void (*function_)(void*);
};

/// A call at the end of the turn, outside every poller. Destroying it withdraws it, and so may its own callback.
class Deferred : public Link<Deferred> {
 public:
  explicit Deferred(Callback callback) noexcept : callback_(callback) {}

 private:
  friend EventLoop;
  Callback callback_;
};

/// Destroying a timer cancels it.
class Timer : public boost::intrusive::set_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
 public:
  /// A quiet timer only looks for work, so its firing does not make an idle worker spin again.
  enum class Kind : std::uint8_t { plain, quiet };

  explicit Timer(Callback callback, Kind kind = Kind::plain) noexcept : callback_(callback), kind_(kind) {}
  void cancel() noexcept { unlink(); }
  [[nodiscard]] bool is_set() const noexcept { return is_linked(); }
  friend bool operator<(const Timer& left, const Timer& right) noexcept { return left.when_ < right.when_; }

 private:
  friend EventLoop;
  Callback callback_;
  Clock::time_point when_;
  Kind kind_;
};

/// Calls back once for each request, when a descriptor is ready. Destroy it before closing the descriptor.
class Watch : Immovable {
 public:
  /// Throws if the system cannot watch one more descriptor.
  Watch(EventLoop& loop, int fd, Callback on_ready);
  ~Watch();
  void await_readable();
  void await_writable();
  /// The descriptor had input that nobody awaited. The kernel spends 0.1 us on each arrival at one that is watched, so
  /// after many such calls this one is not, until the next request.
  void note_polled() noexcept;

 private:
  class Registration;
  Registration* registration_;
};

class EventLoop : Immovable {
 public:
  EventLoop();
  ~EventLoop();

  /// Polls everything that is awake, a few times if that is cheap and finds nothing. Says whether there was work.
  bool turn();
  /// Blocks until there is work, a timer is due, or `deadline`. It may return early. Says whether there was work.
  bool sleep(Clock::time_point deadline);
  /// For a thread that leaves the loop to others while it sleeps: until when it may wait for `descriptor` to become
  /// readable. Nothing if there was work.
  std::optional<Clock::time_point> prepare_to_sleep_outside();
  [[nodiscard]] int descriptor() const noexcept;

  void defer(Deferred& call) noexcept {
    if (!call.is_linked()) deferred_.push_back(call);
  }
  void set(Timer& timer, Clock::time_point when);
  void set(Timer& timer, std::chrono::nanoseconds delay) { set(timer, time_after(delay)); }

  /// An exception that no protocol has caught, which in practice is an exhausted heap, must not end the process. The
  /// loop gives up its spare memory, so that errors can still be made, and has `recover` end the work that it broke.
  void on_breakdown(std::function<void(const Error&)> recover) { recover_ = std::move(recover); }
  /// Starts that recovery. A handler calls it when it has caught such an exception and cannot pass it on.
  void break_down() noexcept;
  /// Runs `step`, and breaks down if that finds the heap full. The caller goes on either way.
  template <class Step>
  void or_break_down(Step step) {
    try {
      step();
    } catch (const std::bad_alloc&) {
      break_down();
    }
  }
  /// Takes the spare memory back, if it can be had.
  void keep_spare_memory() noexcept;

  /// Inside a turn, deferred calls are sure to run soon; outside, only when the application next drives the worker.
  [[nodiscard]] bool in_turn() const noexcept { return in_turn_; }
  /// Has the rest of a call behave as in a turn. Its executor asks when the call ends, and sees to it that one follows.
  void put_off_until_turn() noexcept { in_turn_ = true; }
  bool take_put_off() noexcept { return std::exchange(in_turn_, false); }
  /// For a poller whose poll is a system call: the turn then does not try again.
  void note_slow_poll() noexcept { tries_left_ = 0; }
  /// For a poller that is in a `Pause`: the turn does not give up before that is over.
  void note_pause() noexcept { has_pause_ = true; }
  /// True if the pollers found nothing a moment ago, and will be asked again in a moment.
  [[nodiscard]] bool is_spinning() const noexcept { return is_spinning_; }
  /// For a poller that is being armed: whether that is for a sleep, or only because it has been idle.
  [[nodiscard]] bool is_about_to_sleep() const noexcept { return is_about_to_sleep_; }

  /// Bulk data moves fastest in large steps, and small steps keep urgent work waiting for less long. So the loop is
  /// hurried for a while after urgent work has met bulk data, and those who move that take small steps meanwhile.
  [[nodiscard]] bool is_hurried() const noexcept { return is_hurried_; }
  /// A step of a bulk transfer has been made. `goes_on` is false for its last.
  void note_bulk(bool goes_on) noexcept { is_amid_bulk_ = goes_on; }
  [[nodiscard]] bool is_amid_bulk() const noexcept { return is_amid_bulk_; }
  void note_urgent() noexcept {
    if (!is_amid_bulk_) [[likely]]
      return;
    is_amid_bulk_ = false;
    is_hurried_ = was_hurried_anew_ = is_timed_;
  }

  /// Whether it is time for a turn that looks at timers and descriptors.
  [[nodiscard]] bool is_housekeeping_due() const noexcept {
    return rough_time_ns() - housekept_at_ns_ > ns_between_housekeeping_;
  }
  [[nodiscard]] std::uint64_t turns() const noexcept { return turns_; }
  /// For a simulation, which must not depend on the processor's clock: says whether turns look at timers and
  /// descriptors from now on. Slices then have no end, and the loop is never hurried.
  void force_housekeeping(bool is_due) noexcept {
    ns_between_housekeeping_ = is_due ? 0 : UINT64_MAX;
    is_timed_ = false;
  }

 private:
  friend Poller;
  friend TimeShare;
  friend Watch;
  struct Reactor;

  [[nodiscard]] std::uint64_t slice_ns() const noexcept {
    return is_hurried_ ? 15'000 : is_timed_ ? 75'000 : UINT64_MAX;
  }
  void call_next_in_line() noexcept;
  template <class Step>
  bool as_turn(Step step);
  void recover() noexcept;
  bool poll_all();
  bool run_deferred();
  bool do_housekeeping(Clock::time_point now);
  void age_poller(Poller& poller, Clock::time_point now);
  bool prepare_to_sleep();
  std::optional<Clock::time_point> end_of_sleep();

  std::vector<Poller*> pollers_;  // Awake and armed ones. A parked one leaves a null until the next `do_housekeeping`.
  List<Deferred> deferred_;
  List<TimeShare> line_;
  boost::intrusive::multiset<Timer, boost::intrusive::constant_time_size<false>> timers_;
  std::unique_ptr<Reactor> reactor_;
  std::uint64_t turns_ = 0;
  std::uint64_t housekept_at_ns_ = 0;
  // Polling Asio is a system call, so a spinning loop does it only this often: about every 20 microseconds.
  std::uint64_t ns_between_housekeeping_ = 20'000;
  bool in_turn_ = false;
  unsigned tries_left_ = 0;
  bool has_pause_ = false;
  bool is_spinning_ = false;
  bool is_about_to_sleep_ = false;
  bool woken_ = false;
  bool is_busy_ = false;  // This turn may have taken long, so it looks at the clock.
  bool is_timed_ = true;
  bool is_amid_bulk_ = false;
  bool is_hurried_ = false;
  bool was_hurried_anew_ = false;  // Since the last `do_housekeeping`.
  std::chrono::milliseconds hurry_{};
  Clock::time_point hurried_until_;
  std::function<void(const Error&)> recover_;
  Error breakdown_;
  Deferred recovery_{Callback::to<&EventLoop::recover>(this)};
};

}  // namespace weft::detail
