// Runs many seeds, and goes on after those that fail, crash or hang.
#pragma once

#include <vector>

#include "simulation/milestones.hpp"

namespace weft::simulation {

struct Sweep {
  std::vector<std::uint64_t> failed;
  Coverage reach{};
};

/// Stops early once `most_failures` seeds have failed.
Sweep sweep(std::uint64_t first, std::uint64_t count, std::size_t most_failures);

}  // namespace weft::simulation
