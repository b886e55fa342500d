// How a thread waits: it drives the workers that it can, spins for a while, and then sleeps.
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "engine/runtime/executor.hpp"
#include "engine/runtime/spin_budget.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

using namespace std::chrono_literals;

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
    const bool is_brief = now - since_ <= 2us, is_endless = spin >= Executor::endless_spin;
    if ((now - since_ >= spin && now >= ThisThread::spins_until()) ||
        !(is_brief || is_endless || SpinBudget::of_process().allows_spinning(now))) {
      spins_ = 7;
      return false;
    }
    if (is_brief && !is_sharing_core) return true;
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

bool StateBase::drive_until(Clock::time_point deadline) {
  using Outcome = Executor::Outcome;
  const bool has_deadline = deadline != Clock::time_point::max();
  Executor* worker = driver();
  if (worker != nullptr && !worker->is_inline() && !worker->is_lent() && !has_deadline && !ThisThread::is_resuming())
    worker->producer().keep_backing_off();
  bool others_worked = false;
  for (IdlePolicy idle_policy; !ready();) {
    Outcome outcome = worker != nullptr ? worker->turn() : Outcome::unavailable;
    if (ready() && !ThisThread::has_continuations()) return true;
    const bool resumed = ThisThread::has_continuations() && ThisThread::run_continuations();
    if (ready()) break;
    const bool worked = outcome == Outcome::worked || resumed;
    if (worked) idle_policy.reset();
    if (outcome == Outcome::unavailable) cpu_relax();
    if (!others_worked && idle_policy.skip_clock() && !(worked && has_deadline)) continue;

    const Outcome others = ThisThread::is_held() ? Outcome::unavailable : Executor::turn_others(worker);
    others_worked = others == Outcome::worked;
    const Clock::time_point now = Clock::now();
    if (now >= deadline || ready()) break;
    if (others_worked) idle_policy.reset();
    if (!worked && !others_worked &&
        !idle_policy.keep_spinning(now, worker == nullptr ? spin_without_a_worker : worker->spin()) &&
        !Executor::give_all_back()) {
      // Sleeping without a limit is safe only if the one thing slept on is all that could need this thread.
      const bool is_sure =
          others == Outcome::unavailable && has_fixed_driver() && (outcome == Outcome::idle || !worker->is_inline());
      const Clock::time_point until = is_sure ? deadline : std::min(deadline, idle_policy.next_look(now));
      if (outcome == Outcome::idle) outcome = worker->sleep(until, this);
      if (outcome == Outcome::unavailable) sleep_until(until);
      if (outcome == Outcome::worked) idle_policy.reset();
    }
    worker = driver();
  }
  return ready();
}

void Executor::serve(const StateBase& closed) {
  adopt();
  home_ = owner_;
  is_lendable_ = true;
  IdlePolicy idle_policy;
  std::chrono::nanoseconds spun{};  // A borrower's spinning counts.
  const auto note_work = [&](std::optional<std::chrono::nanoseconds> ago) {
    if (!ago) return;
    idle_policy.reset();
    spun = *ago;
  };
  for (Outcome others = Outcome::unavailable; !closed.ready();) {
    const bool worked = turn() == Outcome::worked;
    if (worked) note_work(0ns);
    // Relaxed: `lend` looks again under the mutex.
    const bool is_asked = asked_by_.load(std::memory_order_relaxed) != nullptr;
    if (!is_asked && others != Outcome::worked && idle_policy.skip_clock()) continue;

    // A continuation may have left this thread with inline workers, which it has to drive too.
    others = turn_others(this);
    const bool is_free = others == Outcome::unavailable;
    const Clock::time_point now = Clock::now();
    if (others == Outcome::worked) note_work(0ns);
    if (is_asked) {
      note_work(lend(is_free));
    } else if (!worked && others != Outcome::worked && !idle_policy.keep_spinning(now, spin() - spun)) {
      if (is_free && is_lendable_) {
        note_work(doze());
      } else if (sleep(is_free ? Clock::time_point::max() : idle_policy.next_look(now), &closed) == Outcome::worked) {
        note_work(0ns);
      }
    }
  }
}

bool Executor::wait_for_work(Clock::time_point deadline) {
  for (IdlePolicy idle_policy;;) {
    Outcome outcome = turn();
    ThisThread::run_continuations();
    if (outcome == Outcome::worked) return true;
    const Clock::time_point now = Clock::now();
    if (now >= deadline) return false;
    if (idle_policy.keep_spinning(now, spin())) continue;
    if (outcome == Outcome::idle) outcome = sleep(deadline);
    if (outcome == Outcome::worked) return true;
    if (outcome == Outcome::unavailable) std::this_thread::sleep_until(std::min(deadline, idle_policy.next_look(now)));
  }
}

void StateBase::sleep_until(Clock::time_point deadline) {
  // Acquire-release: one of this and the write in `publish` sees the other, so no wake-up is lost.
  const std::uint32_t word = word_.fetch_or(has_sleeper, std::memory_order_acq_rel);
  if ((word & is_ready) != 0) return;
  const auto since_boot = std::chrono::nanoseconds{deadline.time_since_epoch()}.count();
  const timespec limit{since_boot / 1'000'000'000, since_boot % 1'000'000'000};
  ::syscall(SYS_futex, &word_, FUTEX_WAIT_BITSET_PRIVATE, word | has_sleeper,
            deadline == Clock::time_point::max() ? nullptr : &limit, nullptr, FUTEX_BITSET_MATCH_ANY);
}

bool StateBase::wait_until(Clock::time_point deadline) {
  if (ThisThread::is_held()) {
    make_error(Errc::would_deadlock,
               "an active-message handler waited for a future, which its worker cannot complete before the handler "
               "returns. The operation goes on. Use then(), or start a coroutine.")
        .raise();
  }
  Executor* const worker = driver();
  if (worker != nullptr && !worker->is_inline()) worker->ask_for_loan();
  // A shorter wait is one poll of many. After a longer one the caller may turn to other things, such as an event loop,
  // and what arrives then must not wait for the end of its lease. If it calls again at once, it keeps the worker.
  const bool is_last_try = deadline != Clock::time_point::max() && deadline - Clock::now() > 50us;
  if (drive_until(deadline)) return true;
  if (is_last_try && worker != nullptr && worker->is_lent()) {
    const Executor::Entry entry{*worker, worker->producer(), Executor::Visit::other};
    if (entry && worker->is_lent()) worker->loop().put_off_until_turn();
  }
  return false;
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
