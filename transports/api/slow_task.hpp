// Work that would hold a worker up, such as pinning a large region, and the threads that do it.
#pragma once

#include <weft/result.hpp>

#include <algorithm>
#include <deque>
#include <mutex>
#include <thread>

#include "engine/support/containers.hpp"
#include "engine/support/fork.hpp"
#include "engine/support/system.hpp"

namespace weft::detail {

/// Whether registering it would keep a worker from its other peers for more than about 100 us.
constexpr bool is_slow_to_register(std::uint64_t size, bool is_on_gpu) noexcept { return is_on_gpu || size >= 4 * mib; }

/// It runs once. Any thread may call.
class SlowTask : public Counted {
 public:
  // Acquire: pairs with `finish`, and so sees all that the task has made.
  [[nodiscard]] bool is_done() const noexcept { return is_done_.load(std::memory_order_acquire); }
  /// Once it is done.
  [[nodiscard]] const Error& failure() const noexcept { return failure_; }

  /// Like `is_done`, and after false it rings the eventfd `wakeup` when it is.
  bool is_done_or_rings(const std::shared_ptr<Fd>& wakeup) {
    if (is_done()) return true;
    const std::scoped_lock lock{mutex_};
    if (is_done()) return true;
    if (std::ranges::find(wakeups_, wakeup) == wakeups_.end()) wakeups_.push_back(wakeup);
    return false;
  }

  void finish() {
    failure_ = attempt([&] { run(); }).failure();
    const std::scoped_lock lock{mutex_};
    is_done_.store(true, std::memory_order_release);
    for (const std::shared_ptr<Fd>& wakeup : std::exchange(wakeups_, {})) ring_event_fd(wakeup->get());
  }

 private:
  /// Throws.
  virtual void run() = 0;

  std::atomic<bool> is_done_{false};
  Error failure_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Fd>> wakeups_;
};

/// A few threads, which exist only while there are tasks. Destroying it waits for all of those.
class TaskThreads : Immovable {
 public:
  ~TaskThreads() {
    for (Runner& runner : runners_) {
      if (runner.thread.joinable()) forks_ == forks_so_far ? runner.thread.join() : runner.thread.detach();
    }
  }

  /// Finishes the task unless it is done, and lets go of it. If no thread can be had, the caller does that.
  void add(Ref<SlowTask> task) noexcept {
    const Result<void> queued = attempt([&] {
      const std::scoped_lock lock{mutex_};
      const auto idle = std::ranges::find(runners_, false, &Runner::is_busy);
      if (idle != runners_.end()) {
        if (idle->thread.joinable()) idle->thread.join();
        idle->thread = start_thread("weft-register", [this, &runner = *idle] { serve(runner); });
        idle->is_busy = true;
      }
      tasks_.push_back(std::move(task));
    });
    if (!queued && !task->is_done()) task->finish();
  }

 private:
  struct Runner {
    std::thread thread;
    bool is_busy = false;
  };

  void serve(Runner& runner) {
    while (const Ref<SlowTask> task = next(runner)) {
      if (!task->is_done()) task->finish();
    }
  }
  Ref<SlowTask> next(Runner& runner) {
    const std::scoped_lock lock{mutex_};
    runner.is_busy = !tasks_.empty();
    if (!runner.is_busy) return {};
    Ref<SlowTask> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  const unsigned forks_ = forks_so_far;
  std::mutex mutex_;
  std::deque<Ref<SlowTask>> tasks_;
  std::array<Runner, 4> runners_;
};

}  // namespace weft::detail
