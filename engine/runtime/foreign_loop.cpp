// An epoll descriptor that holds the event loop's own, and a timerfd.
#include "engine/runtime/foreign_loop.hpp"

#include <sys/epoll.h>
#include <sys/timerfd.h>

namespace weft::detail {

ForeignLoop::ForeignLoop() : both_(::epoll_create1(EPOLL_CLOEXEC)) {
  if (!both_) throw_system_error("create an epoll descriptor");
  alarm_ = Fd{::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)};
  if (!alarm_) throw_system_error("create a timerfd");
  watch(alarm_.get());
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

void ForeignLoop::arm(Executor& executor) {
  std::optional<Clock::time_point> until;
  int own = -1;
  const bool is_idle = executor.prepare_to_doze(until, own) == Executor::Outcome::idle;
  if (own != -1 && !is_watching_executor_) {
    watch(own);
    is_watching_executor_ = true;
  }
  ring_at(is_idle ? *until : Clock::time_point{});
}

}  // namespace weft::detail
