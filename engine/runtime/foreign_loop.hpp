// Lets another library's event loop sleep on behalf of an inline executor, with one descriptor that stands for all of
// the executor's own and for its timers.
#pragma once

#include "engine/runtime/executor.hpp"

namespace weft::detail {

class ForeignLoop {
 public:
  /// Throws if the system has no descriptors to give.
  ForeignLoop();

  /// It is readable until the first `arm`.
  [[nodiscard]] int descriptor() const noexcept { return both_.get(); }
  /// Makes the descriptor unreadable until the executor has work.
  void arm(Executor& executor);

 private:
  void watch(int other) const;
  void ring_at(Clock::time_point when) const noexcept;

  Fd both_;
  Fd alarm_;
  std::atomic<bool> is_watching_executor_{false};
};

}  // namespace weft::detail
