// Starting, pausing and ending the threads for the driver's slow calls.
#include "device/cuda/driver_thread.hpp"

#include <weft/result.hpp>

#include <cstdlib>

#include "engine/support/fork.hpp"
#include "engine/support/system.hpp"

namespace weft::detail::cuda {

// None is ever destroyed, because workers may outlive `main`.
DriverThread& DriverThread::exporting() {
  return made_once([] { return DriverThread{"weft-gpu-export"}; });
}
DriverThread& DriverThread::mapping() {
  return made_once([] { return DriverThread{"weft-gpu-map"}; });
}
DriverThread& DriverThread::unmapping() {
  return made_once([] { return DriverThread{"weft-gpu-unmap"}; });
}

DriverThread::DriverThread(const char* name) : name_(name) {
  // CUDA has been started by now, so this runs before its own handlers tear it down under the threads.
  [[maybe_unused]] static const int registered = std::atexit([] {
    for (DriverThread* thread : {&unmapping(), &mapping(), &exporting()}) thread->stop_for_exit();
  });
}

void DriverThread::stop_for_exit() {
  if (process_ != ::getpid()) return;
  std::unique_lock lock{mutex_};
  ++pauses_;
  using Steady = std::chrono::steady_clock;
  const auto end = Steady::now() + std::chrono::seconds{2};
  while (is_running_ && Steady::now() < end) has_stopped_.wait_for(lock, end - Steady::now());
}

void DriverThread::add(std::function<void()> task) {
  std::unique_lock lock{mutex_};
  waiting_.push_back(std::move(task));
  start();
  // Where the system gives no thread, a transfer should rather be slow than wait for ever. Unmapping can wait.
  if (is_running_ || pauses_ != 0 || this == &unmapping()) return;
  is_running_ = true;
  run(lock);
}

void DriverThread::await_idle() {
  std::unique_lock lock{mutex_};
  while (is_running_) has_stopped_.wait(lock);
}

bool DriverThread::is_paused() {
  const std::scoped_lock lock{mutex_};
  return pauses_ != 0;
}

void DriverThread::start() {
  if (is_running_ || pauses_ != 0 || waiting_.empty()) return;
  is_running_ = bool{attempt([&] {
    start_thread(name_, [this] {
      std::unique_lock lock{mutex_};
      run(lock);
    }).detach();
  })};
}

void DriverThread::run(std::unique_lock<std::mutex>& lock) {
  while (pauses_ == 0 && !waiting_.empty()) {
    std::function<void()> task = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    task();
    task = nullptr;                                // What it holds may add a task when it goes.
    done.fetch_add(1, std::memory_order_release);  // Release: pairs with `tasks_done`.
    lock.lock();
  }
  is_running_ = false;
  has_stopped_.notify_all();
}

UnmapPause::UnmapPause() {
  DriverThread& thread = DriverThread::unmapping();
  const std::scoped_lock lock{thread.mutex_};
  ++thread.pauses_;
}

UnmapPause::~UnmapPause() {
  DriverThread& thread = DriverThread::unmapping();
  const std::scoped_lock lock{thread.mutex_};
  --thread.pauses_;
  thread.start();
}

}  // namespace weft::detail::cuda
