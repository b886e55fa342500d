// The threads that make the driver's slow calls, so that no worker does. Any thread may call.
//
// Each runs its tasks in order, and exists only while it has some. A task must not throw.
#pragma once

#include <unistd.h>
#include <weft/detail/pooled.hpp>
#include <weft/detail/steady_condition.hpp>

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>

namespace weft::detail::cuda {

class DriverThread : Immovable {
 public:
  /// Hands this process's memory to peers. Its tasks never wait for a kernel.
  static DriverThread& exporting();
  /// Maps peers' memory. A task may wait for the unmapping thread.
  static DriverThread& mapping();
  /// Unmaps it, which waits for the kernels that are running.
  static DriverThread& unmapping();

  /// Counts the tasks of all three that have ended. A worker that waits for one looks again when this has moved.
  // Acquire: sees what those tasks wrote.
  static std::uint64_t tasks_done() noexcept { return done.load(std::memory_order_acquire); }

  void add(std::function<void()> task);
  /// Waits until it has no task that it may run.
  void await_idle();
  [[nodiscard]] bool is_paused();

 private:
  friend class UnmapPause;
  explicit DriverThread(const char* name);
  void start();
  void run(std::unique_lock<std::mutex>& lock);
  void stop_for_exit();

  static inline constinit std::atomic<std::uint64_t> done{0};
  const char* name_;
  const pid_t process_ = ::getpid();
  std::mutex mutex_;
  SteadyCondition has_stopped_;
  std::deque<std::function<void()>> waiting_;
  unsigned pauses_ = 0;
  bool is_running_ = false;
};

/// Keeps the unmapping thread from starting a task, for as long as a kernel could be waiting for Weft. Otherwise that
/// kernel could wait for a new mapping, the mapping for the unmapping thread, and that thread for the kernel.
class UnmapPause : Immovable {
 public:
  UnmapPause();
  ~UnmapPause();
};

}  // namespace weft::detail::cuda
