// Which protocol and route a piece of work took, read from the metrics before and after it.
#pragma once

#include <weft/metrics.hpp>

#include <string>

namespace weft::apps {

struct Way {
  std::string protocol;
  std::string route;
};

/// The way that carried the most between the two snapshots.
Way way_taken(const Metrics& before, const Metrics& after);

}  // namespace weft::apps
