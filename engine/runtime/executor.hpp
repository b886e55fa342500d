// What makes a worker an actor: its mailbox, its event loop, and the rule that one thread at a time is inside it.
//
// One thread owns an executor, and enters it without an atomic read-modify-write. Other threads post to the mailbox.
// An inline executor changes hands when another thread drives it while the owner is outside; that thread pays for
// the fence. A threaded one is lent to a caller that would only wait, and its thread takes it back in the same way: see
// lending.cpp. Executors are recycled and never freed, so a future may point at one for as long as it likes.
#pragma once

#include "engine/runtime/event_loop.hpp"
#include "engine/runtime/loan_terms.hpp"
#include "engine/runtime/mailbox.hpp"

namespace weft::detail {

class Executor : Immovable {
 public:
  struct Recycle {
    void operator()(Executor* executor) const noexcept;
  };
  using Lease = std::unique_ptr<Executor, Recycle>;
  enum class Outcome : std::uint8_t { worked, idle, unavailable };
  /// Why a thread enters. A borrower's `call` now and then ends with a turn, so it is made with no lock of Weft's held.
  enum class Visit : std::uint8_t { call, other };

  /// From this length on, a spin never ends.
  static constexpr std::chrono::hours endless_spin{24};

  /// The calling thread owns the executor until `disown`, or until an inline one is taken over.
  static Lease open(bool is_inline, std::chrono::nanoseconds spin);

  /// While true, the calling thread is inside the executor and may touch the worker's state.
  class Entry : Immovable {
   public:
    [[gnu::always_inline]] explicit Entry(Executor& executor) : Entry(executor, executor.mailbox_.producer()) {}
    [[gnu::always_inline]] Entry(Executor& executor, Mailbox::Producer& me, Visit visit = Visit::call)
        : executor_(executor),
          producer_(me),
          visit_(visit),
          entered_(executor.enter(me)),
          is_on_loan_(executor.is_lent()) {}
    [[gnu::always_inline]] ~Entry() {
      if (!entered_) return;
      if (is_on_loan_) [[unlikely]]
        executor_.leave_loan(producer_, visit_);
      // Release: publishes the worker's state to the acquire load in `keep_owner_out`.
      producer_.depth.store(producer_.depth.load(std::memory_order_relaxed) - 1, std::memory_order_release);
      ThisThread::unhold();
    }
    explicit operator bool() const noexcept { return entered_; }
    [[nodiscard]] Mailbox::Producer& producer() const noexcept { return producer_; }

   private:
    Executor& executor_;
    Mailbox::Producer& producer_;
    Visit visit_;
    bool entered_;
    bool
        is_on_loan_;  // Not asked on leaving, since an executor that was closed inside may be another worker's by then.
  };

  /// An `Entry` for a fast path that completes no future and calls no application code. It is false unless this
  /// thread owns the executor, is not already inside, and has no `duties` left. The caller then uses `Entry`.
  class FastEntry : Immovable {
   public:
    [[gnu::always_inline]] explicit FastEntry(Executor& executor) noexcept : me_(executor.enter_fast()) {}
    [[gnu::always_inline]] ~FastEntry() {
      if (me_ != nullptr) me_->depth.store(0, std::memory_order_release);  // As in `~Entry`.
    }
    explicit operator bool() const noexcept { return me_ != nullptr; }

   private:
    Mailbox::Producer* me_;
  };

  /// Runs `task` at once if this thread owns the executor, and posts it otherwise.
  void submit(Task& task) {
    if (const Entry entry{*this, producer(), Visit::other}; entry) return task.run();
    post(task);
  }
  /// For a caller that is about to post, but has work to do first: a sleeping worker wakes meanwhile.
  void wake_early();
  /// Puts `task` in the mailbox, and waits for room if that is full.
  void post(Task& task) { post(task, producer()); }
  [[gnu::noinline]] void post(Task& task, Mailbox::Producer& me);

  /// The calling thread's side of the mailbox.
  Mailbox::Producer& producer() { return mailbox_.producer(); }
  /// As `producer`, but null unless this is the mailbox that the thread used last.
  Mailbox::Producer* recent_producer() noexcept { return mailbox_.recent_producer(); }

  /// One turn of the loop, if this thread owns the executor or can take it over. Continuations run after it.
  Outcome turn();
  /// As `turn`, but blocks until there is work or `deadline`, unless `awaited` is ready.
  Outcome sleep(Clock::time_point deadline, const StateBase* awaited = nullptr);
  /// For a thread that sleeps outside the executor. After `idle`, it may wait for `descriptor` until that time.
  Outcome prepare_to_doze(std::optional<Clock::time_point>& until, int& descriptor);
  /// Drives or waits until the executor has had work. False if `deadline` came first.
  bool wait_for_work(Clock::time_point deadline);
  /// Turns the other executors that this thread owns. `unavailable` if it owns none.
  static Outcome turn_others(const Executor* except);

  /// Keeps an inline executor's owner out while `look`, which must not throw, reads the worker's state. It runs nothing
  /// else, and the owner stays. False if the owner is inside.
  bool look_inside(const std::function<void()>& look);

  /// Sets what a thread calls when it has taken an inline executor over. Any thread may call.
  void on_takeover(std::optional<Callback> callback) {
    const std::scoped_lock lock{takeover_mutex_};
    on_takeover_ = callback;
  }

  /// Hands a threaded executor to its thread: the opener disowns it, and that thread serves it until it has `closed`.
  void disown() noexcept { owner_ = nullptr; }
  void adopt() { owner_ = &producer(); }
  void serve(const StateBase& closed);

  /// Borrows the executor, if its thread is asleep, and runs `task`. False has done neither.
  [[gnu::noinline]] bool run_on_loan(Task& task, Mailbox::Producer& me);
  /// For a thread that is about to wait. It may get the executor now, or in a moment, and its turns then succeed.
  void ask_for_loan();
  /// The same for one that posts a stream, and may never have to wait.
  [[gnu::noinline]] void ask_if_streaming(Mailbox::Producer& me);
  /// For a thread that is about to sleep: ends its loans and withdraws its requests. Says whether it had a loan.
  static bool give_all_back();
  // Relaxed: the place does not change while a thread is inside, and for any other these are hints.
  [[nodiscard]] bool is_lent() const noexcept { return place_.load(std::memory_order_relaxed) == Place::lent; }
  [[nodiscard]] bool is_vacant() const noexcept { return place_.load(std::memory_order_relaxed) == Place::vacant; }

  // Only the thread that is inside the executor may call the next seven.
  /// Calls `function` inside the executor, but never on a borrower's thread: that gives the executor back for it.
  template <class Function>
  void at_home(Function function) {
    if (!is_lent()) return function();
    when_safe([this, later = std::move(function)] {
      const Entry entry{*this};
      later();
    });
  }
  /// Large work holds up no borrower's call, and does not wait for the end of its lease.
  void note_started(std::uint64_t bytes) const noexcept {
    if (is_lent() && bytes >= mib) loop().put_off_until_turn();
  }
  [[nodiscard]] bool is_turning_in_call() const noexcept { return is_turning_in_call_; }
  /// Only `at_home`.
  void allow_loans(bool are_allowed) noexcept { is_lendable_ = are_allowed && !is_inline(); }
  [[nodiscard]] EventLoop& loop() const noexcept;
  /// Runs everything that was posted before the call. Not from within a task.
  void drain_mailbox();
  /// After this turn, rejects all tasks for good, destroys the loop, and completes `closed`.
  void close_after_turn(State<void>& closed) noexcept { closing_ = &closed; }

  // Relaxed: hints for waiters, which cope with a recycled executor.
  [[nodiscard]] bool is_inline() const noexcept { return is_inline_.load(std::memory_order_relaxed); }
  [[nodiscard]] std::chrono::nanoseconds spin() const noexcept { return spin_.load(std::memory_order_relaxed); }

 private:
  class Running;
  /// Who has a threaded executor: its own thread, nobody while that sleeps, or a caller.
  enum class Place : std::uint8_t { home, vacant, lent };

  Executor();
  ~Executor();

  [[gnu::always_inline]] bool enter(Mailbox::Producer& me) {
    // Relaxed: only this thread writes its depth, and the owner is checked again behind the fence.
    if (const std::uint32_t depth = me.depth.load(std::memory_order_relaxed); depth != 0) [[unlikely]] {
      me.depth.store(depth + 1, std::memory_order_relaxed);
      ThisThread::hold();
      return true;
    }
    if (owner_.load(std::memory_order_relaxed) != &me) [[unlikely]]
      return false;
    me.depth.store(1, std::memory_order_relaxed);
    // With the heavy half in `keep_owner_out`: either that thread sees this one inside, or this one sees the owner
    // gone.
    SplitFence::light();
    if (owner_.load(std::memory_order_acquire) != &me || (is_lent() && !enter_loan())) [[unlikely]] {
      me.depth.store(0, std::memory_order_release);
      return false;
    }
    ThisThread::hold();
    // What this thread posted while it was not the owner goes first.
    if ((me.duties() & Mailbox::Producer::catch_up) != 0) [[unlikely]]
      catch_up(me);
    return true;
  }
  [[gnu::always_inline]] Mailbox::Producer* enter_fast() noexcept {
    // Only this executor's own record of the thread can be its owner. The memory orders are those of `enter`.
    auto* me = static_cast<Mailbox::Producer*>(ThisThread::memo().producer);
    if (me == nullptr || owner_.load(std::memory_order_relaxed) != me) return nullptr;
    if ((me->depth.load(std::memory_order_relaxed) | me->duties()) != 0) [[unlikely]]
      return nullptr;
    me->depth.store(1, std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (owner_.load(std::memory_order_acquire) == me) [[likely]]
      return me;
    me->depth.store(0, std::memory_order_release);
    return nullptr;
  }
  [[gnu::cold, gnu::noinline]] void catch_up(Mailbox::Producer& me);
  Mailbox::Producer* keep_owner_out();
  Mailbox::Producer* take_over(Mailbox::Producer& me);
  [[gnu::noinline]] void make_room(Mailbox::Producer& me);
  template <class Step>
  Outcome drive(Step step);
  [[gnu::noinline]] void offer_core() noexcept;
  void close();
  static Executor* first_ever() noexcept;

  /// A thread that is busy with another worker has that one's continuations, which must not be mixed with these.
  static bool enter_loan() noexcept {
    if (ThisThread::is_busy()) return false;
    ThisThread::is_borrowing() = true;
    return true;
  }
  [[gnu::noinline]] void leave_loan(Mailbox::Producer& me, Visit visit) noexcept;
  [[gnu::noinline]] bool turn_on_loan(bool is_in_call);
  [[gnu::cold, gnu::noinline]] void recall(const Mailbox::Producer& me) noexcept;
  bool borrow(Mailbox::Producer& me, bool is_for_wait);
  static bool is_fit_to_borrow() noexcept;
  [[nodiscard]] bool may_lend() const noexcept;
  [[nodiscard]] bool may_borrow() const noexcept;
  void prepare_lending();
  void put_alarm_at(std::uint64_t delay_ns) noexcept;
  void end_loan(bool has_delayed_work) noexcept;
  // The caller of these three holds the mutex.
  void move_to(Mailbox::Producer& borrower) noexcept;
  void move_home() noexcept;
  void give_back(bool has_delayed_work) noexcept;
  // For the worker's thread. The first three say for how long the executor has had no work, if that is news.
  std::optional<std::chrono::nanoseconds> lend(bool is_free);
  std::optional<std::chrono::nanoseconds> doze();
  std::optional<std::chrono::nanoseconds> come_home(bool has_rung);
  Place take_back(bool has_rung);

  // Read by every poster, and rarely written.
  std::atomic<Mailbox::Producer*> owner_{nullptr};
  std::atomic<bool> open_{false};
  std::atomic<bool> armed_{false};
  std::atomic<bool> is_inline_{false};
  std::atomic<Place> place_{Place::home};
  std::atomic<bool> is_lendable_{false};
  std::atomic<bool> is_recalled_{false};
  std::atomic<unsigned> forks_{0};  // `forks_so_far` when it was last driven.
  std::atomic<std::chrono::nanoseconds> spin_{};
  std::atomic<Mailbox::Producer*> asked_by_{nullptr};
  std::atomic<Clock::time_point> lends_from_{};
  std::unique_ptr<Running> running_;
  Mailbox mailbox_;

  State<void>* closing_ = nullptr;
  std::uint64_t offered_at_ns_ = 0;
  std::uint64_t between_offers_ns_ = 0;
  LoanTerms terms_;
  bool is_turning_in_call_ = false;
  Continuation* due_at_home_ = nullptr;
  Mailbox::Producer* home_ = nullptr;
  Fd alarm_;
  std::atomic<std::uint32_t> settings_of_alarm_{0};
  std::atomic<bool> is_summoned_{false};
  std::mutex takeover_mutex_;
  std::optional<Callback> on_takeover_;
  std::atomic<std::uint32_t> kept_out_{0};  // The thread that owned it at the last `keep_owner_out`.
  Executor* next_ever_ = nullptr;
  Executor* next_spare_ = nullptr;
};

}  // namespace weft::detail
