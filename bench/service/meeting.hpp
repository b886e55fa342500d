// Waiting for the other process, through memory that both have mapped.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstdint>

#include "support/copies.hpp"

namespace weft::bench {

/// Processors fetch lines in pairs, so a line that is to be alone takes the room of two.
struct alignas(2 * cache_line) SharedCount {
  std::atomic<std::uint64_t> value;
};

/// It gives way now and then, in case that the other process needs this CPU.
template <class Condition>
void spin_until(Condition is_met) {
  for (unsigned tries = 1; !is_met(); ++tries) {
    if (tries % 16384 == 0) sched_yield();
  }
}

/// Returns when both sides have come as often, and calls `meanwhile` until then.
template <class Function>
void meet(SharedCount& arrivals, Function meanwhile) {
  const std::uint64_t both = (arrivals.value++ | 1U) + 1;
  spin_until([&] {
    meanwhile();
    return arrivals.value >= both;
  });
}

}  // namespace weft::bench
