// What the verbs transport has negotiated, and the lane that it makes of that.
#pragma once

#include "transports/api/transport.hpp"
#include "transports/failover/primary_lane.hpp"
#include "transports/verbs/rails.hpp"

namespace weft::detail::verbs {

struct LaneSetup {
  std::vector<PortDescription> ports;  ///< This side's, in the order of its offer.
  PortOffer mine;
  PortOffer theirs;
  std::optional<RailMap> map;
  std::vector<RailHints> hints;  ///< For each port, on the connecting side.
  bool is_connecting_side = false;
  Error fallback_ban;  ///< Why tcp may not stand in, or empty if it may.
  bool peer_has_gpus = false;
  bool peer_has_card_atomics = false;
};

/// A route's `method`.
enum Method : std::uint8_t { between_hosts = failover::host_method, with_gpu };

/// What the lane says of itself, but for the paths and routes. The chunks are within tcp's limits too.
Capabilities describe();
std::vector<Route> routes_over(std::span<const Path> paths, bool has_gpus, bool peer_has_gpus);

/// Makes the verbs lane, under a failover lane whose backup is `tcp`: the connection's own lane, not yet started.
std::unique_ptr<StartingLane> make_lane(const Environment& environment, std::unique_ptr<Lane> tcp, LaneSetup setup);

}  // namespace weft::detail::verbs
