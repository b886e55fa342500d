// How long to wait before dialling a lost socket or rail again.
#pragma once

#include <weft/detail/future_state.hpp>

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

namespace weft::detail {

/// Exponential back-off, from 10 ms to 10 s.
class RedialBackoff {
 public:
  void on_connected(Clock::time_point now) noexcept { connected_at_ = now; }

  /// Returns the pause before the next dial. Only a connection that has lasted for a second resets the pause, so that
  /// a link that keeps flapping is dialled ever more rarely too.
  std::chrono::nanoseconds on_failure(Clock::time_point now) noexcept {
    using namespace std::chrono_literals;
    if (now - std::exchange(connected_at_, {}).value_or(now) > 1s) pause_ = {};
    pause_ = std::clamp<std::chrono::nanoseconds>(2 * pause_, 10ms, 10s);
    return pause_;
  }

 private:
  std::chrono::nanoseconds pause_{};
  std::optional<Clock::time_point> connected_at_;
};

}  // namespace weft::detail
