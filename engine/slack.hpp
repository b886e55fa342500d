// Looking at a cache line takes it from the core that is about to write it, so a reader that looks less can be faster.
#pragma once

#include <algorithm>

#include "engine/system.hpp"

namespace weft::detail {

/// A moment in which a poller does not look. One that is being armed must `end` it, so as to miss nothing.
class Pause {
 public:
  void begin(std::uint64_t length_in_ticks) noexcept { until_ = ticks() + length_in_ticks; }
  void end() noexcept { until_ = 0; }
  bool is_on() noexcept {
    if (until_ == 0) [[likely]]
      return false;
    if (ticks() < until_) return true;
    end();
    return false;
  }

 private:
  std::uint64_t until_ = 0;
};

/// Keeps the reader of a queue some way behind a busy writer. Right behind it, both would slow to one item for each
/// crossing between the cores. If little gathers in a pause, this is no stream, and pauses become ever rarer.
class Slack : public Pause {
 public:
  /// The reader has taken `count` items in one go. If it `has_caught_up`, a pause may begin.
  void on_read(std::size_t count, bool has_caught_up) noexcept {
    if (std::exchange(has_paused_, false)) {
      patience_ = count >= worth_a_pause ? least_patience : std::min(2 * patience_, most_patience);
      due_in_ = count >= worth_a_pause ? 0 : patience_;
    }
    due_in_ -= std::min(due_in_, count);
    has_paused_ = due_in_ == 0 && has_caught_up;
    if (has_paused_) begin(pause_ticks);
  }
  /// Until the next `on_read`.
  [[nodiscard]] bool has_paused() const noexcept { return has_paused_; }

 private:
  static constexpr std::uint64_t pause_ticks = 4000;  // About 1.5 microseconds.
  static constexpr std::size_t worth_a_pause = 6, least_patience = 64, most_patience = 4096;

  std::size_t patience_ = least_patience;  // Items from a pause that did not pay to the next try.
  std::size_t due_in_ = least_patience;
  bool has_paused_ = false;
};

}  // namespace weft::detail
