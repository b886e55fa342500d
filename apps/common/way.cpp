// Finds the entry of the metrics that grew the most.
#include "common/way.hpp"

#include <utility>

namespace weft::apps {

Way way_taken(const Metrics& before, const Metrics& after) {
  ProtocolMetrics most;
  for (ProtocolMetrics growth : after.protocols) {
    if (growth.protocol == "staging") continue;  // The inner moves of an operation that has an entry of its own.
    for (const ProtocolMetrics& earlier : before.protocols) {
      if (earlier.protocol != growth.protocol || earlier.route != growth.route) continue;
      growth.bytes -= earlier.bytes;
      growth.operations -= earlier.operations;
    }
    if (std::pair{growth.bytes, growth.operations} > std::pair{most.bytes, most.operations}) most = std::move(growth);
  }
  return {most.protocol, most.route};
}

}  // namespace weft::apps
