// An epoll descriptor that holds the event loop's own, and a timerfd.
#include "engine/runtime/foreign_loop.hpp"

#include <sys/epoll.h>
#include <sys/timerfd.h>

namespace weft::detail {

ForeignLoop::ForeignLoop(Executor& executor) : executor_(executor), both_(::epoll_create1(EPOLL_CLOEXEC)) {
  if (!both_) throw_system_error("create an epoll descriptor");
  alarm_ = Fd{::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)};
  if (!alarm_) throw_system_error("create a timerfd");
  watch(alarm_.get());
  ring_at({});
  executor_.on_takeover(Callback::to<&ForeignLoop::on_takeover>(this));
}

void ForeignLoop::on_takeover() noexcept {
  has_changed_hands_ = true;
  ring_at({});
}

void ForeignLoop::watch(int other) const {
  epoll_event event{.events = EPOLLIN, .data = {}};
  if (::epoll_ctl(both_.get(), EPOLL_CTL_ADD, other, &event) != 0 && errno != EEXIST)
    throw_system_error("watch a descriptor");
}

/// Also withdraws the last ring.
void ForeignLoop::ring_at(Clock::time_point when) const noexcept {
  const std::int64_t ns = std::max<std::int64_t>(std::chrono::nanoseconds{when.time_since_epoch()}.count(), 1);
  const itimerspec setting{{}, {ns / 1'000'000'000, ns % 1'000'000'000}};
  ::timerfd_settime(alarm_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

void ForeignLoop::arm() {
  has_changed_hands_ = false;
  std::optional<Clock::time_point> until;
  int own = -1;
  const Executor::Outcome outcome = executor_.prepare_to_doze(until, own);
  if (own != -1 && !is_watching_executor_) {
    watch(own);
    is_watching_executor_ = true;
  }
  // A thread that is inside drives the executor meanwhile, and does not say when it has left.
  if (outcome == Executor::Outcome::unavailable) return ring_at(time_after(std::chrono::milliseconds{1}));
  if (outcome == Executor::Outcome::idle) ring_at(*until);
  if (outcome == Executor::Outcome::worked || has_changed_hands_) ring_at({});
}

}  // namespace weft::detail
