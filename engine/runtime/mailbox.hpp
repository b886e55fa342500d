// A worker's mailbox: one Boost.Lockfree ring for each thread that posts, drained in batches in per-thread order.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <boost/lockfree/spsc_queue.hpp>
#include <mutex>
#include <vector>

#include "engine/runtime/consumer_backoff.hpp"
#include "engine/runtime/time_share.hpp"
#include "engine/support/this_thread.hpp"

namespace weft::detail {

/// A message to a worker. Exactly one of the two functions is called, and it disposes of the task.
class Task {
 public:
  /// On the worker.
  virtual void run() noexcept = 0;
  /// On any thread, because the worker is gone.
  virtual void reject() noexcept = 0;

 protected:
  ~Task() = default;
};

class Mailbox : Immovable {
 public:
  static constexpr std::size_t capacity = 2048;
  static constexpr std::size_t batch_size = 128;

  /// One thread's side of the mailbox.
  class Producer : Immovable {
   public:
    explicit Producer(std::uint32_t number) : thread(number) {}

    /// False if the ring is full.
    bool try_push(Task& task) {
      // Relaxed: only this thread sets the flag, and a stale `true` merely takes the slow way.
      return !has_overflow_.load(std::memory_order_relaxed) && ring_.push(&task);
    }
    /// Never waits. For a thread that is inside a worker: two workers that wait for each other's room would deadlock.
    [[gnu::cold, gnu::noinline]] void push_overflow(Task& task) {
      const std::scoped_lock lock{overflow_mutex_};
      overflow_.push_back(&task);
      // Release: whoever sees the flag, in `pop_all`, also sees all that went into the ring before.
      has_overflow_.store(true, std::memory_order_release);
    }

    /// Numbers a task that this thread is about to post.
    std::uint32_t note(const Task& task) noexcept {
      posted_tasks_[++posted_ % capacity] = &task;
      return posted_;
    }
    /// This thread is done with the task of that number. Futures are mostly taken in the order posted, so it starts to
    /// fetch a later one back from the worker's cache.
    void on_taken(std::uint32_t number) noexcept {
      if (const std::uint32_t later = posted_ - number; later < 2 * fetch_ahead || later >= capacity) return;
      ++taken_;
      fetch(posted_tasks_[(number + fetch_ahead) % capacity]);
    }
    /// Pauses before this thread waits for a future. Right behind the worker, it would fetch the cache lines of each
    /// task while the worker still writes them.
    void keep_backing_off() noexcept {
      backoff_.on_read(std::exchange(taken_, 0), true);
      while (backoff_.is_on()) cpu_relax();
    }

    // The executor's record of this thread, which only this thread writes.
    alignas(cache_line) std::atomic<std::uint32_t> depth{0};  ///< How deeply it is inside the worker.
    std::atomic<bool> posting{false};
    /// What it has to do on entering: run the tasks that it has posted, fence where the kernel does not help, and as a
    /// borrower count even its fastest calls. Only the last is set by another thread, and may get lost.
    enum Duty : std::uint32_t { catch_up = 1, fence = 2, count_calls = 4 };
    std::atomic<std::uint32_t> all_duties{SplitFence::is_light_free() ? 0U : fence};
    // Relaxed: they publish nothing.
    [[nodiscard]] std::uint32_t duties() const noexcept { return all_duties.load(std::memory_order_relaxed); }
    void add(Duty duty) noexcept { all_duties.store(duties() | duty, std::memory_order_relaxed); }
    void drop(Duty duty) noexcept { all_duties.store(duties() & ~duty, std::memory_order_relaxed); }
    std::uint64_t stream_began_ns = 0;
    /// Waiting threads look at this in every executor, so it keeps off the lines that are written.
    alignas(2 * cache_line) const std::uint32_t thread;

   private:
    friend Mailbox;
    [[nodiscard]] std::size_t size() const noexcept { return end_of_waiting_ - next_waiting_ + ring_.read_available(); }
    void empty_ring() {
      std::size_t count = 0;
      // Clearing a place takes its line out of the producer's cache: see `claim_line`.
      ring_.consume_all([&](auto&& task) { waiting_[count++] = std::exchange(task, nullptr); });
      next_waiting_ = 0;
      end_of_waiting_ = count;
    }
    std::vector<Task*> take_overflow() {
      const std::scoped_lock lock{overflow_mutex_};
      has_overflow_.store(false, std::memory_order_relaxed);
      return std::exchange(overflow_, {});
    }

    alignas(2 * cache_line) std::uint32_t posted_ = 0;
    std::size_t taken_ = 0;
    ConsumerBackoff backoff_;
    std::array<const Task*, capacity> posted_tasks_{};
    alignas(cache_line) std::atomic<bool> has_overflow_{false};
    Producer* next_ = nullptr;
    std::mutex overflow_mutex_;
    std::vector<Task*> overflow_;
    alignas(cache_line) boost::lockfree::spsc_queue<Task*, boost::lockfree::capacity<capacity>> ring_;

    // The consumer's: tasks that have left the ring.
    alignas(cache_line) std::size_t next_waiting_ = 0;
    std::size_t end_of_waiting_ = 0;
    std::array<Task*, capacity> waiting_{};
  };

  /// Threads remember their producers, so a mailbox must never be destroyed.
  Mailbox() = default;

  /// The calling thread's side of the mailbox, which is made at the first call.
  Producer& producer() {
    Producer* recent = recent_producer();
    return recent != nullptr ? *recent : find_producer();
  }

  Producer* recent_producer() noexcept {
    const ThisThread::Memo& memo = ThisThread::memo();
    return memo.mailbox == this ? static_cast<Producer*>(memo.producer) : nullptr;
  }

  /// Only the consumer may call this.
  [[nodiscard]] bool has_tasks() noexcept {
    bool has_any = false;
    for_each_producer([&](const Producer& producer) {
      // Relaxed: the overflow is read under its mutex.
      has_any |= producer.size() != 0 || producer.has_overflow_.load(std::memory_order_relaxed);
    });
    return has_any;
  }

  /// Hands `handle` one batch from each producer, and returns the number of tasks. One consumer at a time.
  template <class Handle>
  std::size_t drain_batch(Handle handle, TimeShare& share) {
    std::size_t total = 0;
    for_each_producer([&](Producer& producer) {
      total += pop_batch(producer, handle, &share);
      // Relaxed: the overflow is read under its mutex.
      if (producer.has_overflow_.load(std::memory_order_relaxed)) [[unlikely]]
        total += pop_all(producer, handle);
    });
    return total;
  }

  /// Hands `handle` every task that was posted before the call.
  template <class Handle>
  void drain_all(Handle handle) {
    for_each_producer([&](Producer& producer) { pop_all(producer, handle); });
  }

  template <class Visit>
  void for_each_producer(Visit visit) {
    // Acquire: sees each producer as `add_producer` built it.
    for (Producer* at = first_.load(std::memory_order_acquire); at != nullptr; at = at->next_) visit(*at);
  }

 private:
  static constexpr std::uint32_t fetch_ahead = 8;
  static constexpr std::size_t page_size = 256;
  using Page = std::array<Producer*, page_size>;

  /// The small operations take up to four cache lines.
  static void fetch(const Task* task) noexcept {
    for (std::size_t line = 0; line < 4; ++line)
      prefetch_to_write(reinterpret_cast<const char*>(task) + line * cache_line);
  }

  template <class Handle>
  static std::size_t pop_batch(Producer& producer, Handle& handle, TimeShare* share = nullptr) {
    if (producer.next_waiting_ == producer.end_of_waiting_) producer.empty_ring();
    // No task drains the mailbox, so these stay as they are.
    Task* const* tasks = &producer.waiting_[producer.next_waiting_];
    const std::size_t count = std::min(producer.end_of_waiting_ - producer.next_waiting_, batch_size);
    if (share != nullptr && count > 1) share->begin();
    // Each task sits in the producer's cache, so several are on their way while one runs.
    for (std::size_t i = 0; i < std::min<std::size_t>(count, fetch_ahead); ++i) fetch(tasks[i]);
    std::size_t done = 0;
    while (done < count) {
      if (done + fetch_ahead < count) fetch(tasks[done + fetch_ahead]);
      handle(*tasks[done]);
      if (++done < count && share != nullptr && !share->spend()) break;
    }
    producer.next_waiting_ += done;
    return done;
  }

  template <class Handle>
  static std::size_t pop_all(Producer& producer, Handle& handle) {
    // A producer keeps off its ring while it has overflow, so the ring holds the older tasks.
    const bool has_overflow = producer.has_overflow_.load(std::memory_order_acquire);
    std::size_t total = 0;
    for (const std::size_t present = producer.size(); total < present;) total += pop_batch(producer, handle);
    if (!has_overflow) return total;
    const std::vector<Task*> overflow = producer.take_overflow();
    for (Task* task : overflow) handle(*task);
    return total + overflow.size();
  }

  [[gnu::cold, gnu::noinline]] Producer& find_producer() {
    const std::uint32_t number = ThisThread::number();
    // Acquire: sees the page as `add_producer` cleared it. The entry itself is only ever this thread's.
    const Page* page = pages_[number / page_size].load(std::memory_order_acquire);
    Producer* producer = page != nullptr ? (*page)[number % page_size] : nullptr;
    if (producer == nullptr) producer = &add_producer(number);
    ThisThread::memo() = {this, producer};
    return *producer;
  }

  Producer& add_producer(std::uint32_t number) {
    const std::scoped_lock lock{growth_mutex_};
    auto& page = pages_[number / page_size];
    if (page == nullptr) page = new Page{};
    auto* producer = new Producer{number};
    (*page.load())[number % page_size] = producer;
    producer->next_ = first_;
    first_ = producer;
    return *producer;
  }

  std::atomic<Producer*> first_{nullptr};
  std::array<std::atomic<Page*>, ThisThread::max_threads / page_size> pages_{};
  std::mutex growth_mutex_;
};

}  // namespace weft::detail
