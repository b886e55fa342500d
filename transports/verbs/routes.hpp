// What a verbs lane says of itself.
#pragma once

#include "transports/failover/primary_lane.hpp"

namespace weft::detail::verbs {

/// A route's `method`.
enum Method : std::uint8_t { between_hosts = failover::host_method, with_gpu };

/// Everything but the paths and routes. The chunks are within tcp's limits too.
Capabilities describe();
std::vector<Route> routes_over(std::span<const Path> paths, bool has_gpus, bool peer_has_gpus);

}  // namespace weft::detail::verbs
