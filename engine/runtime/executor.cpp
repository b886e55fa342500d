// Opening, driving, handing over and closing an executor.
#include "engine/runtime/executor.hpp"

#include "engine/support/fork.hpp"
#include "engine/support/own_sockets.hpp"

#include <sched.h>
#include <sys/eventfd.h>

#include "engine/runtime/spin_budget.hpp"

namespace weft::detail {
namespace {
constinit ProcessMutex registry_mutex;
constinit std::atomic<Executor*> all_executors{nullptr};
constinit Executor* spare_executors = nullptr;
/// `forks_so_far` when an executor was last opened. Relaxed, here and elsewhere: only a fork makes these counts differ.
constinit std::atomic<unsigned> forks_at_last_open{0};

constexpr auto run_task = [](Task& task) { task.run(); };

/// Tells a thread that posts in a loop that nobody has been taking its tasks.
class StallWatch {
 public:
  bool is_look_due() noexcept {
    constexpr std::uint64_t between_looks_ns = 20'000;
    if (++posts_ % 32 != 0) [[likely]]
      return false;
    const std::uint64_t now = rough_time_ns();
    if (now - looked_at_ns_ < between_looks_ns) return false;
    looked_at_ns_ = now;
    return true;
  }
  bool has_stalled(std::uint32_t drains) noexcept { return std::exchange(drains_, drains) == drains; }

 private:
  std::uint32_t posts_ = 0, drains_ = 0;
  std::uint64_t looked_at_ns_ = 0;
};
[[gnu::tls_model("initial-exec")]] constinit thread_local StallWatch stall_watch;

/// Says whether another thread ran for a moment, which is most likely the worker's.
bool lets_another_run() noexcept {
  const std::uint64_t away_ns = yield_core_ns();
  return away_ns > 3000 && away_ns < 200'000;
}
}  // namespace

/// The parts that exist between `open` and `close`: the loop, and the mailbox's poller.
class Executor::Running final : public EventLoop, Poller {
 public:
  explicit Running(Executor& executor) : Poller(static_cast<EventLoop&>(*this)), executor_(executor) {
    watch_.await_readable();
    activate();
  }

  const Fd bell = make_event_fd();
  /// Counts the turns that have taken tasks. Relaxed: it is a hint.
  std::atomic<std::uint32_t> drains{0};

 private:
  bool poll() override {
    if (!backoff_.is_on()) return executor_.mailbox_.has_tasks() && drain();
    note_pause();
    return false;
  }
  [[gnu::noinline]] bool drain() {
    if (share_.is_waiting()) return true;
    const std::size_t count = executor_.mailbox_.drain_batch(run_task, share_);
    backoff_.on_read(count, count < Mailbox::batch_size && !share_.is_waiting());
    if (count != 0) drains.store(drains.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    return count != 0;
  }
  WakeUp arm() override {
    backoff_.end();
    executor_.armed_ = true;
    return WakeUp::racy;
  }
  // Relaxed: a poster that misses this only rings once too often.
  void disarm() override { executor_.armed_.store(false, std::memory_order_relaxed); }
  void on_bell() {
    eventfd_t count = 0;
    ::eventfd_read(bell.get(), &count);
    watch_.await_readable();
    activate();
  }

  Executor& executor_;
  ConsumerBackoff backoff_;
  TimeShare share_{*this};
  Watch watch_{*this, bell.get(), Callback::to<&Running::on_bell>(this)};
};

Executor::Executor() = default;
Executor::~Executor() = default;

Executor::Lease Executor::open(bool is_inline, std::chrono::nanoseconds spin) {
  SplitFence::prepare();
  SpinBudget::of_process().find_quotas();
  Lease executor;
  {
    const std::scoped_lock lock{registry_mutex};
    // A thread that a forked child lacks may have been posting to a spare one.
    if (forks_at_last_open.exchange(forks_so_far) != forks_so_far) spare_executors = nullptr;
    if (spare_executors != nullptr) {
      executor.reset(std::exchange(spare_executors, spare_executors->next_spare_));
    } else {
      executor.reset(new Executor);
      executor->next_ever_ = all_executors;
      all_executors = executor.get();
    }
  }
  executor->running_ = std::make_unique<Running>(*executor);
  executor->forks_ = forks_so_far.load();
  executor->is_inline_ = is_inline;
  executor->spin_ = spin;
  executor->open_ = true;
  executor->owner_ = &executor->producer();
  if (!is_inline) executor->prepare_lending();
  return executor;
}

Executor* Executor::first_ever() noexcept { return all_executors; }

void Executor::Recycle::operator()(Executor* executor) const noexcept {
  if (executor->open_) executor->close();  // A worker that never came to life.
  const std::scoped_lock lock{registry_mutex};
  executor->next_spare_ = std::exchange(spare_executors, executor);
}

EventLoop& Executor::loop() const noexcept { return *running_; }

[[gnu::flatten]] void Executor::wake_early() {
  struct Nothing final : Task, Pooled {
    void run() noexcept override { delete this; }
    void reject() noexcept override { delete this; }
  };
  // Relaxed: if this is wrong, the post that follows wakes the worker.
  if (armed_.load(std::memory_order_relaxed) && !is_inline() && !ThisThread::is_held() && !is_lent() && !may_borrow())
    post(*new Nothing);
}

void Executor::post(Task& task, Mailbox::Producer& me) {
  for (;;) {
    me.posting.store(true, std::memory_order_relaxed);
    // With the heavy half in `close`: either it waits for this push, or this thread sees the executor closed.
    SplitFence::light();
    if (!open_.load(std::memory_order_acquire)) [[unlikely]] {
      me.posting.store(false, std::memory_order_release);
      return task.reject();
    }
    bool pushed = me.try_push(task);
    if (!pushed && ThisThread::is_busy()) [[unlikely]] {
      me.push_overflow(task);
      pushed = true;
    }
    // No fence: the loop allows for a poster that misses the flag. Relaxed: the ring publishes the task.
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (armed_.load(std::memory_order_relaxed) && armed_.exchange(false)) ring_event_fd(running_->bell.get());
    if (is_lent()) [[unlikely]]
      recall(me);
    me.add(Mailbox::Producer::catch_up);
    const bool has_stalled = !is_inline() && stall_watch.is_look_due() &&
                             stall_watch.has_stalled(running_->drains.load(std::memory_order_relaxed));
    // Release: publishes the push to the acquire load in `close`.
    me.posting.store(false, std::memory_order_release);
    // If the worker's thread shares this core, it would else get it only when this one's time slice ends.
    if (has_stalled && !ThisThread::is_busy() && lets_another_run()) [[unlikely]] {
      ask_for_loan();
      ::sched_yield();
    }
    if (pushed) [[likely]]
      return;
    make_room(me);
  }
}

/// An inline worker that nobody drives would never empty its mailbox, so this thread borrows it for that.
void Executor::make_room(Mailbox::Producer& me) {
  if (is_lent() && Entry{*this, me, Visit::other}) return;  // It has just got the loan that it had asked for.
  Mailbox::Producer* lender = take_over(me);
  if (lender == nullptr) {
    ::sched_yield();
    return;
  }
  static_cast<void>(Entry{*this});  // Entering runs what this thread has posted.
  const std::scoped_lock lock{takeover_mutex_};
  if (owner_ == &me) owner_ = lender;
}

void Executor::drain_mailbox() { mailbox_.drain_all(run_task); }

void Executor::catch_up(Mailbox::Producer& me) {
  me.drop(Mailbox::Producer::catch_up);
  drain_mailbox();
}

/// Takes the executor from its owner, and returns that, unless it is inside. The caller holds the mutex.
Mailbox::Producer* Executor::keep_owner_out() {
  Mailbox::Producer* owner = owner_;
  if (owner == nullptr || owner->depth != 0) return nullptr;
  kept_out_ = owner->thread;
  owner_ = nullptr;
  SplitFence::heavy();
  // Acquire: sees the worker's state as the owner left it in `~Entry`.
  if (owner->depth.load(std::memory_order_acquire) == 0) return owner;
  owner_ = owner;
  return nullptr;
}

/// Returns the owner so far, or null if that one stays.
Mailbox::Producer* Executor::take_over(Mailbox::Producer& me) {
  if (!is_inline()) return nullptr;
  const std::unique_lock lock{takeover_mutex_, std::try_to_lock};
  Mailbox::Producer* owner = lock && is_inline() ? keep_owner_out() : nullptr;
  if (owner == nullptr) return nullptr;
  owner_ = &me;
  if (on_takeover_) (*on_takeover_)();
  return owner;
}

bool Executor::look_inside(const std::function<void()>& look) {
  const std::unique_lock lock{takeover_mutex_, std::try_to_lock};
  Mailbox::Producer* owner = lock ? keep_owner_out() : nullptr;
  if (owner == nullptr) return false;
  look();
  owner_ = owner;  // This store lets the owner's next writes follow those reads.
  return true;
}

template <class Step>
[[gnu::always_inline]] inline Executor::Outcome Executor::drive(Step step) {
  Mailbox::Producer& me = mailbox_.producer();
  // Relaxed: `Entry` checks the owner properly. A turn within a turn would meet half-changed state.
  if (me.depth.load(std::memory_order_relaxed) != 0) return Outcome::unavailable;
  if (owner_.load(std::memory_order_relaxed) != &me && take_over(me) == nullptr) return Outcome::unavailable;
  const Entry entry{*this, me, Visit::other};
  if (!entry) return Outcome::unavailable;
  if (const unsigned forks = forks_so_far.load(std::memory_order_relaxed);
      forks_.load(std::memory_order_relaxed) != forks) [[unlikely]] {
    forks_ = forks;
    keep_lent_sockets();
  }
  const bool worked = step(*running_);
  if (closing_ != nullptr) [[unlikely]] {
    State<void>* closed = std::exchange(closing_, nullptr);
    close();
    closed->succeed();
  }
  return worked ? Outcome::worked : Outcome::idle;
}

Executor::Outcome Executor::turn() {
  bool is_hurried = false;
  const Outcome outcome = drive([&](EventLoop& loop) {
    if (is_lent()) [[unlikely]]
      return turn_on_loan(false);
    is_hurried = loop.is_hurried();
    return loop.turn();
  });
  if (is_hurried && outcome == Outcome::worked && !is_inline()) [[unlikely]]
    offer_core();
  return outcome;
}

/// The thread that posts the urgent work, or waits for it, may share this core. Behind bulk data it would get it only
/// after milliseconds. A thread that keeps the core for long is another kind, and gets few further offers.
void Executor::offer_core() noexcept {
  const std::uint64_t began = rough_time_ns();
  if (began - offered_at_ns_ < between_offers_ns_) return;
  const std::uint64_t away_ns = yield_core_ns();
  offered_at_ns_ = began + away_ns;
  between_offers_ns_ = away_ns > 500'000 ? std::min<std::uint64_t>(4 * away_ns, 20'000'000) : 5000;
}

Executor::Outcome Executor::sleep(Clock::time_point deadline, const StateBase* awaited) {
  return drive([=](EventLoop& loop) {
    // Entering may have run tasks, and another thread may have driven the worker since this one last looked.
    return ThisThread::has_continuations() || (awaited != nullptr && awaited->ready()) || loop.sleep(deadline);
  });
}

Executor::Outcome Executor::prepare_to_doze(std::optional<Clock::time_point>& until, int& descriptor) {
  return drive([&](EventLoop& loop) {
    descriptor = loop.descriptor();
    until = loop.prepare_to_sleep_outside();
    return !until || ThisThread::has_continuations();
  });
}

Executor::Outcome Executor::turn_others(const Executor* except) {
  Outcome outcome = Outcome::unavailable;
  const std::uint32_t me = ThisThread::number();
  for (Executor* executor = all_executors; executor != nullptr; executor = executor->next_ever_) {
    // A forked child with a worker of its own would otherwise take its parent's messages.
    if (executor->forks_.load(std::memory_order_relaxed) < forks_at_last_open.load(std::memory_order_relaxed)) continue;
    const Mailbox::Producer* owner = executor->owner_;
    if (executor == except || (owner != nullptr ? owner->thread : executor->kept_out_.load()) != me) continue;
    // One that is only being looked at is still this thread's to drive, so it must not sleep for good.
    outcome = std::min({outcome, owner != nullptr ? executor->turn() : Outcome::idle, Outcome::idle});
  }
  return outcome;
}

void Executor::close() {
  {
    const std::scoped_lock lock{takeover_mutex_};
    kept_out_ = 0;
    owner_ = nullptr;
    is_lendable_ = false;
    asked_by_ = nullptr;
    lends_from_ = Clock::time_point{};
    terms_ = {};
  }
  open_ = false;
  SplitFence::heavy();
  mailbox_.for_each_producer([](Mailbox::Producer& producer) {
    while (producer.posting.load(std::memory_order_acquire)) ::sched_yield();
    producer.all_duties &= ~Mailbox::Producer::count_calls;
  });
  // What a rejection posts in turn must be rejected too, so this thread no longer counts as inside.
  Mailbox::Producer& me = mailbox_.producer();
  const std::uint32_t depth = me.depth.exchange(0);
  mailbox_.drain_all([](Task& task) { task.reject(); });
  me.depth = depth;
  running_.reset();
  alarm_ = {};
}

}  // namespace weft::detail
