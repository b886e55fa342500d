// Waiting for a condition that other threads or processes bring about.
#pragma once

#include "support/wait.hpp"

#include <thread>

namespace weft::test {

/// Waits until `condition` holds, and drives no worker. False at the deadline.
[[nodiscard]] inline bool comes_true(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

}  // namespace weft::test
