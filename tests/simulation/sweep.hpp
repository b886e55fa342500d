// Runs many seeds, and goes on after those that fail, crash or hang.
#pragma once

#include <vector>

#include "simulation/simulate.hpp"

namespace weft::simulation {

struct Sweep {
  std::vector<std::uint64_t> failed;
  Coverage reach{};
};

/// Stops early once `most_failures` seeds have failed.
Sweep sweep(Simulate* program, std::uint64_t first, std::uint64_t count, std::size_t most_failures);

}  // namespace weft::simulation
