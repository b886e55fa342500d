// Pauses for the consumer of a queue between two cores. Reading a cache line takes it from the core that is about to
// write it, so a consumer that polls less often can be faster.
#pragma once

#include <algorithm>

#include "engine/support/system.hpp"

namespace weft::detail {

/// A short time in which a poller does not poll. A poller must `end` its pause before it sleeps, or it could miss work.
class Pause {
 public:
  void begin(std::uint64_t length_ns) noexcept {
    began_ = rough_time_ns();
    length_ = length_ns;
  }
  void end() noexcept { length_ = 0; }
  bool is_on() noexcept {
    if (length_ == 0) [[likely]]
      return false;
    if (rough_time_ns() - began_ < length_) return true;  // A clock that steps back ends it too.
    end();
    return false;
  }

 private:
  std::uint64_t length_ = 0;
  std::uint64_t began_ = 0;
};

/// Keeps the reader of a queue some way behind a busy writer. Right behind it, the reader's core would fetch the lines
/// that are about to be written, and both would slow to one item for each crossing between the cores. If little gathers
/// in a pause, this is no stream, and pauses become ever rarer.
class ConsumerBackoff : public Pause {
 public:
  /// The reader has taken `count` items in one go. If it `has_caught_up`, a pause may begin.
  void on_read(std::size_t count, bool has_caught_up) noexcept {
    if (std::exchange(has_paused_, false)) adapt_pause(count);
    due_in_ -= std::min(due_in_, count);
    has_paused_ = due_in_ == 0 && has_caught_up;
    if (has_paused_) begin(next_length_);
  }
  /// Puts the next pause off. Call it when the reader has answered, since the writer then waits and sends no stream.
  void put_off() noexcept { due_in_ = retry_after_; }
  /// Whether the last `on_read` began a pause.
  [[nodiscard]] bool has_paused() const noexcept { return has_paused_; }

 private:
  // In nanoseconds, for a stream of two million items a second or more.
  static constexpr std::uint64_t shortest = 1500, longest = 12'000, ns_per_item = 500;
  static constexpr std::size_t enough = 80, least_retry_after = 256, most_retry_after = 8192;

  void adapt_pause(std::size_t count) noexcept {
    if (count * ns_per_item < next_length_) {  // Too few items gathered for the pause to be worth its time.
      due_in_ = retry_after_ = std::min(2 * retry_after_, most_retry_after);
      next_length_ = longest;
      return;
    }
    due_in_ = 0;
    retry_after_ = least_retry_after;
    next_length_ = std::clamp(count < enough ? next_length_ * 5 / 4 : next_length_ * 7 / 8, shortest, longest);
  }

  std::uint64_t next_length_ = longest;
  std::size_t retry_after_ = least_retry_after;  // Items from a pause that did not pay to the next try.
  std::size_t due_in_ = least_retry_after;
  bool has_paused_ = false;
};

}  // namespace weft::detail
