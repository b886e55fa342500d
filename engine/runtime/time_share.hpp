// How heavy work shares a worker by time.
//
// Work that finishes within a slice of time runs in every turn of the loop. Work that does not gives way, and waits in
// a line from which the loop takes one a turn. So a light peer or a timer waits for one slice, however many peers are
// heavy, and the heavy ones get equal time.
#pragma once

#include "engine/runtime/event_loop.hpp"

namespace weft::detail {

/// The claim of one kind of work, such as a peer's frames. A poller whose work `is_waiting` says that it has worked.
class TimeShare : public Link<TimeShare> {
 public:
  /// The loop defers `resume`, if there is one, when the wait is over.
  explicit TimeShare(EventLoop& loop, Deferred* resume = nullptr) noexcept : loop_(loop), resume_(resume) {}

  [[nodiscard]] bool is_waiting() const noexcept { return is_linked(); }
  /// Whether giving way would cost more than the rest of this turn.
  [[nodiscard]] bool has_rivals() const noexcept { return !is_empty(loop_.line_); }

  void begin() noexcept {
    began_ = rough_time_ns();
    if (began_ - std::exchange(checked_at_, began_) > stale_after_ns) stride_ = until_check_ = 1;
  }
  /// Counts one item of so many bytes. False if the slice is over, and the work has given way.
  bool spend(std::size_t bytes = 0) noexcept {
    until_check_ -= static_cast<std::int64_t>(1 + bytes / bytes_per_item);
    return until_check_ > 0 || check();
  }
  /// As `spend`, but it always reads the clock.
  [[gnu::noinline]] bool check() noexcept {
    const std::uint64_t now = rough_time_ns();
    const bool is_cheap = now - std::exchange(checked_at_, now) < cheap_stride_ns;
    until_check_ = stride_ = is_cheap ? std::min(2 * stride_, longest_stride) : 1;
    const std::uint64_t used = now - began_, slice = loop_.slice_ns();
    if (used < slice) return true;
    debt_ns_ = std::min(debt_ns_ + (used - slice), most_debt_ns);
    loop_.is_busy_ = true;
    give_way();
    return false;
  }
  void give_way() noexcept {
    if (!is_waiting()) loop_.line_.push_back(*this);
  }

 private:
  friend EventLoop;
  // Reading the clock costs as much as a small message, so it is read ever more rarely while the items prove cheap.
  static constexpr std::int64_t longest_stride = 64;
  static constexpr std::size_t bytes_per_item = 512;
  static constexpr std::uint64_t cheap_stride_ns = 5000, stale_after_ns = 500'000;
  /// Bounded, since the time may have gone to another thread.
  static constexpr std::uint64_t most_debt_ns = 1'000'000;

  std::int64_t until_check_ = 1;
  std::int64_t stride_ = 1;
  std::uint64_t began_ = 0;
  std::uint64_t checked_at_ = 0;
  std::uint64_t debt_ns_ = 0;  // By how much it has overrun its slices. It pays by letting others go first.
  EventLoop& loop_;
  Deferred* resume_;
};

}  // namespace weft::detail
