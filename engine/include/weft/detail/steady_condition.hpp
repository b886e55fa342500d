// A condition variable whose timed waits ignore changes to the time of day. The standard one follows them where it was
// compiled against a glibc before 2.30, as the wheel is.
#pragma once

#include <pthread.h>

#include <chrono>
#include <mutex>

namespace weft::detail {

class SteadyCondition {
 public:
  SteadyCondition() noexcept {
    pthread_condattr_t attributes;
    ::pthread_condattr_init(&attributes);
    ::pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    ::pthread_cond_init(&condition_, &attributes);
    ::pthread_condattr_destroy(&attributes);
  }
  SteadyCondition(const SteadyCondition&) = delete;
  SteadyCondition& operator=(const SteadyCondition&) = delete;
  ~SteadyCondition() { ::pthread_cond_destroy(&condition_); }

  void notify_all() noexcept { ::pthread_cond_broadcast(&condition_); }

  // Both may return early, as any wait on a condition may.
  void wait(std::unique_lock<std::mutex>& lock) noexcept {
    ::pthread_cond_wait(&condition_, lock.mutex()->native_handle());
  }
  void wait_for(std::unique_lock<std::mutex>& lock, std::chrono::nanoseconds time) noexcept {
    timespec end{};
    ::clock_gettime(CLOCK_MONOTONIC, &end);
    time += std::chrono::nanoseconds{end.tv_nsec};
    const auto seconds = std::chrono::floor<std::chrono::seconds>(time);
    end.tv_sec += seconds.count();
    end.tv_nsec = (time - seconds).count();
    ::pthread_cond_timedwait(&condition_, lock.mutex()->native_handle(), &end);
  }

 private:
  pthread_cond_t condition_{};
};

}  // namespace weft::detail
