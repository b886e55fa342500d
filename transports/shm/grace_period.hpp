// How long an end waits for a peer that was writing under a `Permit` when the permit ended, and has not said since
// that it is done.
//
// A thread that runs is done within microseconds, and one that has left its core checks the permit before it writes
// again. That leaves a thread whose core is itself held up, as a virtual one may be. So the period lasts until every
// core has been seen to run, twice and with time in between. That takes about 0.1 s.
#pragma once

#include <memory>

#include "engine/support/system.hpp"

namespace weft::detail::shm {

/// It begins when it is made.
class GracePeriod {
 public:
  /// Has to be polled. It waits only if no thread can be started.
  [[nodiscard]] bool is_over() noexcept;

 private:
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  std::shared_ptr<std::atomic<bool>> have_cores_run_;
  bool is_over_ = false;
};

}  // namespace weft::detail::shm
