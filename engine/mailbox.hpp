// A worker's mailbox: one Boost.Lockfree ring for each thread that posts, drained in batches in per-thread order.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <boost/lockfree/spsc_queue.hpp>
#include <mutex>
#include <vector>

#include "engine/system.hpp"
#include "engine/this_thread.hpp"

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
    void push_overflow(Task& task);

    // The executor's record of this thread, which only this thread writes.
    alignas(cache_line) std::atomic<std::uint32_t> depth{0};  ///< How deeply it is inside the worker.
    std::atomic<bool> posting{false};
    bool has_posted = false;
    const std::uint32_t thread;

   private:
    friend Mailbox;
    alignas(cache_line) std::atomic<bool> has_overflow_{false};
    Producer* next_ = nullptr;
    std::mutex overflow_mutex_;
    std::vector<Task*> overflow_;
    alignas(cache_line) boost::lockfree::spsc_queue<Task*, boost::lockfree::capacity<capacity>> ring_;
  };

  /// Threads remember their producers, so a mailbox must never be destroyed.
  Mailbox() = default;

  /// The calling thread's.
  Producer& producer() {
    const ThisThread::Memo& memo = ThisThread::memo();
    return memo.mailbox == this ? *static_cast<Producer*>(memo.producer) : find_producer();
  }

  /// For the consumer.
  [[nodiscard]] bool has_tasks() noexcept {
    bool has_any = false;
    for_each_producer([&](const Producer& producer) {
      // Relaxed: the overflow is read under its mutex.
      has_any |= producer.ring_.read_available() != 0 || producer.has_overflow_.load(std::memory_order_relaxed);
    });
    return has_any;
  }

  /// Hands `handle` one batch from each producer, and returns the number of tasks. One consumer at a time.
  template <class Handle>
  std::size_t drain_batch(Handle handle) {
    std::size_t total = 0;
    for_each_producer([&](Producer& producer) {
      total += pop_batch(producer, handle);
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
  static constexpr std::size_t page_size = 256;
  using Page = std::array<Producer*, page_size>;

  /// The small operations take up to four cache lines.
  static void fetch(const Task* task) noexcept {
    for (std::size_t line = 0; line < 4; ++line)
      prefetch_to_write(reinterpret_cast<const char*>(task) + line * cache_line);
  }

  template <class Handle>
  static std::size_t pop_batch(Producer& producer, Handle& handle) {
    if (producer.ring_.read_available() == 0) return 0;
    std::array<Task*, batch_size> tasks;
    const std::size_t count = producer.ring_.pop(tasks.data(), batch_size);
    // Each task sits in the producer's cache, so several are on their way while one runs.
    constexpr std::size_t ahead = 8;
    for (std::size_t i = 0; i < std::min(count, ahead); ++i) fetch(tasks[i]);
    for (std::size_t i = 0; i < count; ++i) {
      if (i + ahead < count) fetch(tasks[i + ahead]);
      handle(*tasks[i]);
    }
    return count;
  }

  template <class Handle>
  static std::size_t pop_all(Producer& producer, Handle& handle) {
    // A producer keeps off its ring while it has overflow, so the ring holds the older tasks.
    const bool has_overflow = producer.has_overflow_.load(std::memory_order_acquire);
    std::size_t total = 0;
    for (const std::size_t present = producer.ring_.read_available(); total < present;) {
      total += pop_batch(producer, handle);
    }
    if (!has_overflow) return total;
    const std::vector<Task*> overflow = take_overflow(producer);
    for (Task* task : overflow) handle(*task);
    return total + overflow.size();
  }

  static std::vector<Task*> take_overflow(Producer& producer);
  [[gnu::cold, gnu::noinline]] Producer& find_producer();
  Producer& add_producer(std::uint32_t number);

  std::atomic<Producer*> first_{nullptr};
  std::array<std::atomic<Page*>, ThisThread::max_threads / page_size> pages_{};
  std::mutex growth_mutex_;
};

}  // namespace weft::detail
