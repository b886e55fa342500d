// A poller for what cannot wake the loop, as a GPU cannot. It keeps the loop awake for a while after it last had
// work. From then on a sleeping loop looks ever more rarely, down to once a millisecond.
#pragma once

#include "engine/runtime/event_loop.hpp"
#include "engine/runtime/spin_budget.hpp"

namespace weft::detail {

class TimedPoller : public Poller {
 protected:
  explicit TimedPoller(EventLoop& loop) noexcept : Poller(loop) {}
  ~TimedPoller() = default;

  /// Call when work has started whose end nothing will announce.
  void keep_polling() {
    is_fresh_ = true;
    activate();
  }
  /// Call when no such work is left. The loop leaves this poller alone until the next `keep_polling`.
  void stop_polling() noexcept {
    timer_.cancel();
    park();
  }

 private:
  /// The loop stays awake this long, since most copies on a GPU end well within it.
  static constexpr std::chrono::milliseconds alert_for{5};

  WakeUp arm() final {
    const Clock::time_point now = Clock::now();
    if (std::exchange(is_fresh_, false)) alert_until_ = now + alert_for;
    if (!loop().is_about_to_sleep() || (now < alert_until_ && SpinBudget::of_process().allows_spinning(now))) {
      activate();
    } else {
      // A copy over PCIe may well take longer, and is then seen late by a hundredth of its time at most.
      const Clock::duration pause = std::max<Clock::duration>(now - alert_until_ + alert_for, alert_for) / 100;
      loop().set(timer_, now + std::min<Clock::duration>(pause, std::chrono::microseconds{900}));
    }
    return WakeUp::certain;
  }
  void on_timer() { activate(); }

  bool is_fresh_ = false;
  Clock::time_point alert_until_;
  Timer timer_{Callback::to<&TimedPoller::on_timer>(this), Timer::Kind::quiet};
};

}  // namespace weft::detail
