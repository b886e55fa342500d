// Lets another library's event loop sleep on behalf of an inline executor, with one descriptor that stands for all of
// the executor's own and for its timers.
#pragma once

#include "engine/runtime/executor.hpp"

namespace weft::detail {

class ForeignLoop : Immovable {
 public:
  /// Throws if the system has no descriptors to give.
  explicit ForeignLoop(Executor& executor);
  ~ForeignLoop() { executor_.on_takeover(std::nullopt); }

  /// It is readable until the first `arm`.
  [[nodiscard]] int descriptor() const noexcept { return both_.get(); }
  /// Makes the descriptor unreadable until the executor has work.
  void arm();

 private:
  void watch(int other) const;
  void ring_at(Clock::time_point when) const noexcept;
  /// A thread that drives the executor for a while leaves its pollers unarmed, and may set timers.
  void on_takeover() noexcept;

  Executor& executor_;
  Fd both_;
  Fd alarm_;
  std::once_flag watching_executor_;
  std::atomic<bool> has_changed_hands_{false};  // Since `arm` began.
};

}  // namespace weft::detail
