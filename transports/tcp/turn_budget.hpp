// How much one socket moves before the worker's other pollers get their turn. Large system calls are faster, and small
// ones keep a message waiting for less long. So a socket takes a small budget for a while after messages have come or
// gone in the middle of its bulk data.
#pragma once

#include <weft/detail/future_state.hpp>

#include "engine/support/system.hpp"

namespace weft::detail::tcp {

/// The most that one system call may move. The slack keeps a record's head from leaving a few bytes for another call.
constexpr std::uint64_t with_header_slack(std::uint64_t budget) noexcept { return budget + 24 * kib; }

class TurnBudget {
 public:
  [[nodiscard]] std::uint64_t bytes() const noexcept { return bytes_; }

  /// Call this after each poll that leaves bulk data unfinished. `messages` counts the small messages so far.
  void on_bulk_pending(std::uint64_t messages) noexcept {
    const Clock::time_point now = Clock::now();
    if (std::exchange(messages_, messages) != messages && is_in_bulk_) small_until_ = now + std::chrono::seconds{1};
    bytes_ = now < small_until_ ? small : large;
    is_in_bulk_ = true;
  }
  /// Call this after every other poll.
  void on_idle() noexcept { is_in_bulk_ = false; }

 private:
  static constexpr std::uint64_t small = 96 * kib, large = mib;

  std::uint64_t bytes_ = large;
  std::uint64_t messages_ = 0;
  Clock::time_point small_until_;
  bool is_in_bulk_ = false;
};

}  // namespace weft::detail::tcp
