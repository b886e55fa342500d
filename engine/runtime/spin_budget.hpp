// Keeps idle spinning within a cgroup's CPU quota. A group that uses its quota up is stopped for the rest of the
// period, which costs far more than the wake-ups that spinning saves. So threads spin only while the whole group, with
// its real work and its other processes, stays well below the quota.
#pragma once

#include <weft/detail/future_state.hpp>

#include <vector>

#include "engine/support/fork.hpp"

namespace weft::detail {

/// Any thread may call.
class SpinBudget : Immovable {
 public:
  static SpinBudget& of_process();

  /// Until this is called there is no limit. Unchanged quotas keep their balance. `root` is put before every path.
  void find_quotas(const std::string& root = {});
  // Relaxed: an answer that is a moment old does as well.
  bool allows_spinning(Clock::time_point now) noexcept {
    if (now >= next_review_.load(std::memory_order_relaxed)) review(now);
    return is_allowed_.load(std::memory_order_relaxed);
  }

 private:
  /// A token bucket, in nanoseconds of CPU time.
  struct Quota {
    std::string folder;
    double rate;
    double capacity;
    double balance;
    double used;
  };

  void review(Clock::time_point now) noexcept;

  std::atomic<Clock::time_point> next_review_{Clock::time_point::max()};
  std::atomic<bool> is_allowed_{true};
  ProcessMutex mutex_;
  std::vector<Quota> quotas_;
  Clock::time_point reviewed_at_;
  double cpus_ = 1;
};

}  // namespace weft::detail
