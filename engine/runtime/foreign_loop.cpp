// An epoll descriptor that holds the event loop's own, and a timerfd.
#include "engine/runtime/foreign_loop.hpp"

#include <sys/epoll.h>

namespace weft::detail {

ForeignLoop::ForeignLoop(Executor& executor) : executor_(executor), both_(::epoll_create1(EPOLL_CLOEXEC)) {
  if (!both_) throw_system_error("create an epoll descriptor");
  alarm_ = make_timer_fd();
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
  if (::epoll_ctl(both_.get(), EPOLL_CTL_ADD, other, &event) != 0) throw_system_error("watch a descriptor");
}

/// Also withdraws the last ring.
void ForeignLoop::ring_at(Clock::time_point when) const noexcept {
  set_timer_fd(alarm_.get(), std::max<std::chrono::nanoseconds>(when - Clock::now(), std::chrono::nanoseconds{1}));
}

void ForeignLoop::arm() {
  has_changed_hands_ = false;
  std::optional<Clock::time_point> until;
  int own = -1;
  const Executor::Outcome outcome = executor_.prepare_to_doze(until, own);
  if (own != -1) std::call_once(watching_executor_, [&] { watch(own); });
  // A thread that is inside drives the executor meanwhile, and does not say when it has left.
  if (outcome == Executor::Outcome::unavailable) return ring_at(time_after(std::chrono::milliseconds{1}));
  if (outcome == Executor::Outcome::idle) ring_at(*until);
  if (outcome == Executor::Outcome::worked || has_changed_hands_) ring_at({});
}

}  // namespace weft::detail
