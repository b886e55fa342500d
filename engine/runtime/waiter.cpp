// Blocking on a future, and waking those who do.
#include "engine/runtime/waiter.hpp"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

using namespace std::chrono_literals;
using Outcome = Executor::Outcome;

/// Whether this thread's last yield let another run briefly. That is most likely one that waits just like it, and then
/// spinning only keeps it from the core. A long absence means a thread that will not give the core back.
[[gnu::tls_model("initial-exec")]] constinit thread_local bool is_sharing_core = false;

/// How long a thread has been without work, and what it should do about that.
class IdlePolicy {
 public:
  void reset() noexcept { since_ = {}; }
  /// True for all but one call in 8, so that a short wait reads no clock.
  bool skip_clock() noexcept { return ++spins_ % 8 != 0 && !is_sharing_core; }
  /// True while less than `spin` has passed. With more threads than cores, the one waited for may need this core.
  bool keep_spinning(Clock::time_point now, std::chrono::nanoseconds spin) noexcept {
    if (since_ == Clock::time_point{}) since_ = now;
    if (now - since_ >= spin && now >= ThisThread::spins_until()) {
      spins_ = 7;
      return false;
    }
    if (now - since_ <= 2us && !is_sharing_core) return true;
    ::sched_yield();
    const Clock::duration away = Clock::now() - now;
    is_sharing_core = away > 2us && away < 100us;
    return true;
  }
  /// When to look again at what cannot wake this thread: soon at first, rarely after a long silence.
  [[nodiscard]] Clock::time_point next_look(Clock::time_point now) const noexcept {
    return now + std::clamp<Clock::duration>((now - since_) / 8, 200us, 20ms);
  }

 private:
  unsigned spins_ = 0;
  Clock::time_point since_;
};

/// For a thread that drives nothing, and only waits for a worker's thread.
constexpr std::chrono::nanoseconds spin_without_a_worker = 50us;

}  // namespace

bool Waiter::wait(StateBase& state, Clock::time_point deadline) {
  const bool has_deadline = deadline != Clock::time_point::max();
  Executor* driver = state.driver();
  if (driver != nullptr && !driver->is_inline() && !has_deadline && !ThisThread::is_resuming())
    driver->producer().keep_backing_off();
  bool others_worked = false;
  for (IdlePolicy idle_policy; !state.ready();) {
    Outcome outcome = driver != nullptr ? driver->turn() : Outcome::unavailable;
    if (state.ready() && !ThisThread::has_continuations()) return true;
    const bool resumed = ThisThread::has_continuations() && ThisThread::run_continuations();
    if (state.ready()) break;
    const bool worked = outcome == Outcome::worked || resumed;
    if (worked) idle_policy.reset();
    if (outcome == Outcome::unavailable) cpu_relax();
    if (!others_worked && idle_policy.skip_clock() && !(worked && has_deadline)) continue;

    const Outcome others = ThisThread::is_held() ? Outcome::unavailable : Executor::turn_others(driver);
    others_worked = others == Outcome::worked;
    const Clock::time_point now = Clock::now();
    if (now >= deadline || state.ready()) break;
    if (others_worked) idle_policy.reset();
    if (!worked && !others_worked &&
        !idle_policy.keep_spinning(now, driver == nullptr ? spin_without_a_worker : driver->spin())) {
      // Sleeping without a limit is safe only if the one thing slept on is all that could need this thread.
      const bool is_sure = others == Outcome::unavailable && state.has_fixed_driver() &&
                           (outcome == Outcome::idle || !driver->is_inline());
      const Clock::time_point until = is_sure ? deadline : std::min(deadline, idle_policy.next_look(now));
      if (outcome == Outcome::idle) outcome = driver->sleep(until, &state);
      if (outcome == Outcome::unavailable) sleep_on(state, until);
      if (outcome == Outcome::worked) idle_policy.reset();
    }
    driver = state.driver();
  }
  return state.ready();
}

bool Waiter::wait_for_work(Executor& executor, Clock::time_point deadline) {
  for (IdlePolicy idle_policy;;) {
    Outcome outcome = executor.turn();
    ThisThread::run_continuations();
    if (outcome == Outcome::worked) return true;
    const Clock::time_point now = Clock::now();
    if (now >= deadline) return false;
    if (idle_policy.keep_spinning(now, executor.spin())) continue;
    if (outcome == Outcome::idle) outcome = executor.sleep(deadline);
    if (outcome == Outcome::worked) return true;
    if (outcome == Outcome::unavailable) std::this_thread::sleep_until(std::min(deadline, idle_policy.next_look(now)));
  }
}

void Waiter::sleep_on(StateBase& state, Clock::time_point deadline) {
  // Acquire-release: one of this and the write in `publish` sees the other, so no wake-up is lost.
  const std::uint32_t word = state.word_.fetch_or(StateBase::has_sleeper, std::memory_order_acq_rel);
  if ((word & StateBase::is_ready) != 0) return;
  const auto since_boot = std::chrono::nanoseconds{deadline.time_since_epoch()}.count();
  const timespec limit{since_boot / 1'000'000'000, since_boot % 1'000'000'000};
  ::syscall(SYS_futex, &state.word_, FUTEX_WAIT_BITSET_PRIVATE, word | StateBase::has_sleeper,
            deadline == Clock::time_point::max() ? nullptr : &limit, nullptr, FUTEX_BITSET_MATCH_ANY);
}

bool StateBase::wait_until(Clock::time_point deadline) {
  if (ThisThread::is_held()) {
    make_error(Errc::would_deadlock,
               "an active-message handler waited for a future, which its worker cannot complete before the handler "
               "returns. The operation goes on. Use then(), or start a coroutine.")
        .raise();
  }
  return Waiter::wait(*this, deadline);
}

void StateBase::notify(std::uint32_t before) noexcept {
  // The sleeper may have freed this already. Waking uses only the address, and a stray wake-up is harmless.
  if ((before & has_sleeper) != 0) ::syscall(SYS_futex, &word_, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
  if ((before & has_continuation) != 0) {
    ThisThread::schedule(*continuation_);  // It holds a reference until it has run.
  } else if (before < 2 * one_ref) {
    delete this;
  }
}

}  // namespace weft::detail
