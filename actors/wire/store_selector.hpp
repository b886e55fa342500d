// Chooses how bulk frames are written into a ring that another core reads. Plain stores leave them in the cache, which
// is faster if the two cores share one. Streaming stores go through memory, which can be twice as fast if they do not.
// Heap memory crosses shm this way, so the choice sets the speed of caches that Weft did not allocate.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "engine/support/system.hpp"

namespace weft::detail {

/// Threads move between cores, so each round of frames begins with a trial: it times the way in use, then the other.
class StoreSelector {
 public:
  /// A frame with fewer bytes, in all or in its average piece, is written plainly and not counted.
  static constexpr std::uint64_t least_frame = 32 * kib;
  static constexpr std::uint64_t least_piece = 2 * kib;

  [[nodiscard]] bool wants_streaming() const noexcept {
    return is_streaming_ != (stage() == warming_other || stage() == timing_other);
  }
  [[nodiscard]] bool wants_cost() const noexcept { return stage() == timing_own || stage() == timing_other; }

  /// `cost` is the time for each byte, if that was wanted.
  void on_written(float cost) noexcept {
    const unsigned ended = stage();
    costs_[frame_ % frames_per_stage] = cost;
    frame_ = (frame_ + 1) % frames_per_round;
    if (stage() == ended) return;
    if (ended == timing_own) own_cost_ = median_cost();
    if (ended != timing_other) return;
    const float other_cost = median_cost();
    is_streaming_ = is_streaming_ ? other_cost > margin * own_cost_ : own_cost_ > margin * other_cost;
  }

 private:
  /// A stage fills the ring at least once, since after a change the lines are still as the other way left them.
  static constexpr unsigned frames_per_stage = 16;
  static constexpr unsigned frames_per_round = 4096;
  static constexpr unsigned timing_own = 1, warming_other = 2, timing_other = 3;
  /// Streaming has to win by this factor, because the writer does not see that it costs the reader more.
  static constexpr float margin = 1.3F;

  [[nodiscard]] unsigned stage() const noexcept { return frame_ / frames_per_stage; }
  float median_cost() noexcept {
    std::ranges::sort(costs_);
    return costs_[frames_per_stage / 2];
  }

  bool is_streaming_ = false;
  unsigned frame_ = 0;
  float own_cost_ = 0;
  std::array<float, frames_per_stage> costs_{};
};

}  // namespace weft::detail
