// The simulation's one entry.
#pragma once

#include <ostream>

#include "simulation/milestones.hpp"

namespace weft::simulation {

/// Runs one seed to its end, and counts the milestones that it reaches. `trace` may be null.
/// If a rule is broken, it says which on standard output and ends the process.
void simulate(std::uint64_t seed, std::ostream* trace, Coverage& reach);

}  // namespace weft::simulation
