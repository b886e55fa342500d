// The simulation's two programs.
#pragma once

#include <ostream>

#include "simulation/milestones.hpp"

namespace weft::simulation {

/// Runs one seed to its end, and counts the milestones that it reaches. `trace` may be null.
/// If a rule is broken, it says which on standard output and ends the process.
using Simulate = void(std::uint64_t seed, std::ostream* trace, Coverage& reach);

/// Every kind of operation between three workers, each on bytes of its own.
Simulate simulate;
/// The memory checker: puts and reads of several peers, on the same few blocks.
Simulate simulate_checker;

}  // namespace weft::simulation
