// How a thread waits: it drives the workers that it can, spins for a while, and then sleeps.
#pragma once

#include "engine/runtime/executor.hpp"

namespace weft::detail {

class Waiter {
 public:
  /// Until `state` is ready. False if `deadline` came first.
  static bool wait(StateBase& state, Clock::time_point deadline);
  /// Until `executor` has had work. False if `deadline` came first.
  static bool wait_for_work(Executor& executor, Clock::time_point deadline);

 private:
  static void sleep_on(StateBase& state, Clock::time_point deadline);
};

}  // namespace weft::detail
