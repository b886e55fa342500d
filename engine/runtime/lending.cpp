// Lending a threaded executor to a caller, and taking it back.
//
//   home -> lent     a waiting thread has asked, and the worker's thread hands over between two turns
//   home -> vacant   that thread falls asleep, which it does outside the executor
//   vacant -> lent   a caller takes the executor to start an operation or to wait, and does not wait for a wake-up
//   vacant -> home   the worker's thread wakes
//   lent -> home     the borrower gives it back, or the alarm rings and the worker's thread finds the borrower outside
//
// Each step is made under `takeover_mutex_`. During a loan the worker's thread sleeps on the alarm alone. The borrower
// puts that off for as long as it drives, so in a tight loop of calls the thread never wakes. A borrower never sleeps,
// and never runs the program's code: it gives the executor back, with the continuations that are due.
#include <poll.h>
#include <unistd.h>

#include "engine/gpu/gpus.hpp"
#include "engine/runtime/executor.hpp"
#include "engine/runtime/spin_budget.hpp"

namespace weft::detail {
namespace {

[[gnu::tls_model("initial-exec")]] constinit thread_local bool has_made_worker = false;

/// Sleeps until the alarm rings, `other` is readable, or `limit` has passed, and says whether it rang.
bool await_alarm(const Fd& alarm, int other, std::optional<std::chrono::nanoseconds> limit) noexcept {
  std::array<pollfd, 2> watched{{{alarm.get(), POLLIN, 0}, {other, POLLIN, 0}}};
  const std::int64_t limit_ns = limit ? std::max<std::int64_t>(limit->count(), 0) : 0;
  const timespec time{limit_ns / 1'000'000'000, limit_ns % 1'000'000'000};
  std::uint64_t rings = 0;
  return ::ppoll(watched.data(), watched.size(), limit ? &time : nullptr, nullptr) > 0 && watched[0].revents != 0 &&
         ::read(alarm.get(), &rings, sizeof rings) > 0;
}

}  // namespace

void Executor::prepare_lending() {
  has_made_worker = true;
  // A forked child must not drive what its parent had borrowed. It has one thread, and may find the mutex held.
  [[maybe_unused]] const int& fork_handler = made_once([] {
    return ::pthread_atfork(nullptr, nullptr, [] {
      for (Executor* executor = first_ever(); executor != nullptr; executor = executor->next_ever_) {
        executor->is_lendable_ = false;
        executor->asked_by_ = nullptr;
        if (executor->place_ != Place::home) executor->move_home();
      }
    });
  });
  alarm_ = make_timer_fd();
}

/// A borrower may have to launch a copy, which CUDA forbids on the thread that runs its host functions. The driver does
/// not say which one that is, but a thread that has made a worker is the program's own.
bool Executor::is_fit_to_borrow() noexcept {
  return !ThisThread::is_busy() && (has_made_worker || Gpus::get() == nullptr);
}

/// A caller that may not spin would give the executor back at once.
bool Executor::may_lend() const noexcept {
  // Relaxed: checked again under the mutex, or by the thread that writes them.
  if (!is_lendable_.load(std::memory_order_relaxed) || spin().count() == 0) return false;
  const Clock::time_point now = Clock::now();
  return now >= lends_from_.load(std::memory_order_relaxed) &&
         (spin() >= endless_spin || SpinBudget::of_process().allows_spinning(now));
}

/// Unless a post has rung the bell, for then the worker's thread is on its way.
bool Executor::may_borrow() const noexcept {
  return is_vacant() && armed_.load(std::memory_order_relaxed) && is_fit_to_borrow() && may_lend();
}

void Executor::move_to(Mailbox::Producer& borrower) noexcept {
  is_recalled_ = false;
  is_summoned_ = false;
  place_ = Place::lent;
  owner_ = &borrower;
}

void Executor::move_home() noexcept {
  kept_out_ = 0;
  place_ = Place::home;
  owner_ = home_;
}

void Executor::end_loan(bool has_delayed_work) noexcept {
  const std::chrono::nanoseconds pause(terms_.end(rough_time_ns(), has_delayed_work));
  lends_from_ = Clock::now() + pause;
}

// The borrower's side.

void Executor::put_alarm_at(std::uint64_t delay_ns) noexcept {
  is_summoned_ = delay_ns == LoanTerms::summons;
  ++settings_of_alarm_;  // First, so that `take_back` sees a change only if the alarm will ring again.
  set_timer_fd(alarm_.get(), std::chrono::nanoseconds{delay_ns});
}

bool Executor::borrow(Mailbox::Producer& me, bool is_for_wait) {
  if (!may_borrow()) return false;
  const std::unique_lock lock{takeover_mutex_, std::try_to_lock};
  if (!lock || !is_vacant() || !is_lendable_) return false;
  const std::uint64_t now = rough_time_ns();
  terms_.begin(now);
  if (is_for_wait) put_alarm_at(terms_.renew(now));
  move_to(me);
  return true;
}

bool Executor::run_on_loan(Task& task, Mailbox::Producer& me) {
  if (!borrow(me, false)) return false;
  const Entry entry{*this, me};
  if (!entry) return false;
  task.run();
  loop().put_off_until_turn();  // Leaving then sets the alarm.
  return true;
}

void Executor::ask_for_loan() {
  Mailbox::Producer& me = producer();
  // Relaxed: hints. The worker's thread decides under the mutex.
  if (owner_.load(std::memory_order_relaxed) == &me || !is_fit_to_borrow() || borrow(me, true)) return;
  if (!is_lent() && asked_by_.load(std::memory_order_relaxed) == nullptr && may_lend()) asked_by_ = &me;
}

void Executor::ask_if_streaming(Mailbox::Producer& me) {
  const std::uint64_t now = rough_time_ns();
  if (now - std::exchange(me.stream_began_ns, now) < LoanTerms::time_of_stream) ask_for_loan();
}

bool Executor::turn_on_loan(bool is_in_call) {
  const std::uint64_t began = rough_time_ns();
  if (terms_.is_renewal_due(began)) put_alarm_at(terms_.renew(began));
  is_turning_in_call_ = is_in_call;
  const bool worked = loop().turn();
  is_turning_in_call_ = false;
  terms_.on_turn(began, rough_time_ns(), worked, is_in_call);
  return worked;
}

void Executor::leave_loan(Mailbox::Producer& me, Visit visit) noexcept {
  if (me.depth.load(std::memory_order_relaxed) != 1) return;
  if (loop().take_put_off()) {
    if (terms_.summon(rough_time_ns())) put_alarm_at(LoanTerms::summons);
  } else if (visit == Visit::call && terms_.is_look_due()) {
    const std::uint64_t now = rough_time_ns();
    if (terms_.are_calls_rapid(now)) me.drop(Mailbox::Producer::count_calls);
    if (terms_.is_turn_due(now)) turn_on_loan(true);
  }
  Continuation* const left = ThisThread::has_continuations() ? ThisThread::run_or_take_continuations() : nullptr;
  ThisThread::is_borrowing() = false;
  // After the alarm was set, which may have withdrawn the ring of a recall.
  if (left == nullptr && !is_recalled_ && !terms_.is_neglected()) [[likely]]
    return;
  const std::scoped_lock lock{takeover_mutex_};
  due_at_home_ = left;
  give_back(true);
}

void Executor::give_back(bool has_delayed_work) noexcept {
  end_loan(has_delayed_work);
  move_home();
  set_timer_fd(alarm_.get(), std::chrono::nanoseconds{1});
}

bool Executor::give_all_back() {
  const auto is_mine = [me = ThisThread::number()](const Mailbox::Producer* producer) {
    return producer != nullptr && producer->thread == me && producer->depth == 0;
  };
  bool had_any = false;
  for (Executor* executor = first_ever(); executor != nullptr; executor = executor->next_ever_) {
    // In this order, since `lend` clears the request last.
    if (!is_mine(executor->asked_by_) && !(executor->place_ == Place::lent && is_mine(executor->owner_))) continue;
    const std::scoped_lock lock{executor->takeover_mutex_};
    if (is_mine(executor->asked_by_)) executor->asked_by_ = nullptr;
    if (!executor->is_lent() || !is_mine(executor->owner_)) continue;
    executor->give_back(false);
    had_any = true;
  }
  return had_any;
}

/// The borrower may be away, and what another thread posts must not wait for it.
void Executor::recall(const Mailbox::Producer& me) noexcept {
  if (owner_ == &me && !ThisThread::is_busy()) return;  // It got the executor while it was posting.
  if (!is_recalled_.exchange(true)) set_timer_fd(alarm_.get(), std::chrono::nanoseconds{1});
}

// The side of the worker's thread.

std::optional<std::chrono::nanoseconds> Executor::lend(bool is_free) {
  {
    const std::scoped_lock lock{takeover_mutex_};
    Mailbox::Producer* const borrower = asked_by_;
    const bool lends = borrower != nullptr && is_free && may_lend();
    if (lends) {
      const std::uint64_t now = rough_time_ns();
      terms_.begin(now);
      const std::uint64_t lease = terms_.renew(now);
      move_to(*borrower);
      set_timer_fd(alarm_.get(), std::chrono::nanoseconds{lease});
    }
    asked_by_ = nullptr;
    if (!lends) return std::nullopt;
  }
  return come_home(false);
}

std::optional<std::chrono::nanoseconds> Executor::doze() {
  std::optional<Clock::time_point> until;
  int descriptor = -1;
  if (prepare_to_doze(until, descriptor) == Outcome::worked) return std::chrono::nanoseconds{0};
  if (!until || !is_lendable_) return std::nullopt;
  {
    const std::scoped_lock lock{takeover_mutex_};
    owner_ = nullptr;
    place_ = Place::vacant;
  }
  std::optional<std::chrono::nanoseconds> limit;
  // In whole milliseconds, as `EventLoop::sleep` has it, so that timers that are close together share a wake-up.
  if (*until != Clock::time_point::max()) limit = std::chrono::ceil<std::chrono::milliseconds>(*until - Clock::now());
  return come_home(await_alarm(alarm_, descriptor, limit));
}

/// Sleeps until the executor is at home. Returns where it was: `home` means that a borrower has given it back.
Executor::Place Executor::take_back(bool has_rung) {
  using std::chrono::nanoseconds;
  std::optional<nanoseconds> retry;       // Set while the lease is over, and the borrower is still inside.
  std::optional<std::uint32_t> settings;  // At the last ring.
  for (;; has_rung = await_alarm(alarm_, -1, retry)) {
    const std::scoped_lock lock{takeover_mutex_};
    const Place place = place_;
    const std::uint32_t so_far = settings_of_alarm_;
    const bool was_renewed = settings != so_far;
    if (has_rung) settings = so_far;
    if (has_rung && was_renewed && place == Place::lent && !is_summoned_ && !is_recalled_) {
      // The borrower may be making calls under a `FastEntry`, which leave no trace. Its next one will renew the lease.
      owner_.load()->all_duties |= Mailbox::Producer::count_calls;
      set_timer_fd(alarm_.get(), std::chrono::nanoseconds{LoanTerms::summons});
      retry.reset();
      continue;
    }
    const bool is_due = has_rung || is_recalled_ || (retry && !was_renewed);
    if (place != Place::lent || (is_due && keep_owner_out() != nullptr)) {
      move_home();
      return place;
    }
    retry = std::min(retry ? 2 * *retry : nanoseconds{LoanTerms::summons}, nanoseconds{LoanTerms::longest_lease});
    if (!is_due) retry.reset();
  }
}

std::optional<std::chrono::nanoseconds> Executor::come_home(bool has_rung) {
  const Place place = take_back(has_rung);
  ThisThread::schedule_all(std::exchange(due_at_home_, nullptr));
  const bool worked = turn() == Outcome::worked;
  if (place == Place::lent) end_loan(worked || is_recalled_);
  if (worked) return std::chrono::nanoseconds{0};
  if (place == Place::vacant) return std::nullopt;
  return std::chrono::nanoseconds(terms_.idle_for(rough_time_ns()));
}

}  // namespace weft::detail
