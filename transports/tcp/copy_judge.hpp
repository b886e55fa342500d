// Chooses between a plain send and the splicer, by what each has just cost this core. Neither always wins: the splicer
// is three times as fast between two dies of an AMD EPYC, and a third slower on a Sapphire Rapids.
#pragma once

#include <algorithm>
#include <limits>

#include "engine/support/system.hpp"

namespace weft::detail::tcp {

/// It tries the ring first. From then on the ring gets a spell whenever plain sends are far slower than its last one.
class CopyJudge {
 public:
  [[nodiscard]] bool wants_ring(std::uint64_t now) const noexcept {
    return ring_bytes_ < trial_bytes || now - spell_began_ < spell_ticks_;
  }

  /// A large send has taken from tick `began` to tick `ended`.
  void on_sent(bool was_by_ring, std::uint64_t bytes, std::uint64_t began, std::uint64_t ended) noexcept {
    const double cost = static_cast<double>(ended - began) / static_cast<double>(bytes);
    if (was_by_ring) {
      ring_bytes_ += bytes;
      ring_cost_ = std::min(ring_cost_, cost);
      return;
    }
    slow_sends_ = cost > margin * ring_cost_ ? slow_sends_ + 1 : 0;
    if (slow_sends_ < 3) return;
    *this = {};
    spell_began_ = ended;
    spell_ticks_ = 300'000'000;  // About a tenth of a second, beside which the next three plain sends cost little.
  }

 private:
  static constexpr std::uint64_t trial_bytes = 6 * mib;  // More than a ringful, whose first use faults pages in.
  /// The ring's cost is its best, and leaves out that the reader finds the bytes in no cache.
  static constexpr double margin = 2;

  double ring_cost_ = std::numeric_limits<double>::infinity();  // Ticks for each byte.
  std::uint64_t ring_bytes_ = 0;
  unsigned slow_sends_ = 0;
  std::uint64_t spell_began_ = 0;
  std::uint64_t spell_ticks_ = 0;
};

}  // namespace weft::detail::tcp
