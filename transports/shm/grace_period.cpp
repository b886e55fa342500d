// Waiting for every core, on a thread that only a peer which stands still makes necessary.
#include "transports/shm/grace_period.hpp"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace weft::detail::shm {
namespace {

constexpr std::chrono::milliseconds grace_step{20};

void await_all_cores() noexcept {
  for (int round = 0; round < 2; ++round) {
    // A kernel with `nohz_full` cores refuses the call, and then time alone has to do.
    const bool has_waited = ::syscall(SYS_membarrier, MEMBARRIER_CMD_GLOBAL, 0, 0) == 0;
    std::this_thread::sleep_for(has_waited ? grace_step : 5 * grace_step);
  }
}

}  // namespace

bool GracePeriod::is_over() noexcept {
  if (is_over_ || have_cores_run_) return is_over_ || *have_cores_run_;
  if (std::chrono::steady_clock::now() - began_ < grace_step) return false;
  try {
    have_cores_run_ = std::make_shared<std::atomic<bool>>();
    start_thread("weft-grace", [have_run = have_cores_run_] {
      await_all_cores();
      *have_run = true;
    }).detach();
  } catch (...) {
    await_all_cores();
    is_over_ = true;
  }
  return is_over_;
}

}  // namespace weft::detail::shm
