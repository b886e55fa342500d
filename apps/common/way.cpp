// Finds the entry of the metrics that grew the most.
#include "common/way.hpp"

#include <algorithm>
#include <utility>

namespace weft::apps {

Way way_taken(const Metrics& before, const Metrics& after) {
  std::vector<ProtocolMetrics> grown;
  for (ProtocolMetrics growth : after.protocols) {
    if (growth.protocol == "staging") continue;  // The inner moves of an operation that has an entry of its own.
    for (const ProtocolMetrics& earlier : before.protocols) {
      if (earlier.protocol != growth.protocol || earlier.route != growth.route) continue;
      growth.bytes -= earlier.bytes;
      growth.operations -= earlier.operations;
    }
    if (growth.bytes != 0 || growth.operations != 0) grown.push_back(std::move(growth));
  }
  if (grown.empty()) return {};
  std::ranges::sort(grown, std::greater{}, [](const auto& row) { return std::pair{row.bytes, row.operations}; });
  // What the peer has moved has no route here, and outweighs this side's own if that took several.
  const std::string& protocol = grown.front().protocol;
  const auto routed =
      std::ranges::find_if(grown, [&](const auto& row) { return row.protocol == protocol && !row.route.empty(); });
  return {protocol, routed != grown.end() ? routed->route : ""};
}

}  // namespace weft::apps
