// The lane over libfabric. It runs under a failover lane, which carries its greetings and stands in while it is down.
#pragma once

#include "transports/api/transport.hpp"
#include "transports/fabric/card_plan.hpp"
#include "transports/fabric/library.hpp"

namespace weft::detail::fabric {

struct LaneSetup {
  std::vector<Device> devices;  ///< Those of `plan.mine`.
  CardPlan plan;
  bool has_gpus = false;  ///< Whether this side has a driver, and a provider that takes GPU memory.
  bool peer_has_gpus = false;
  Error fallback_ban;
};

std::unique_ptr<StartingLane> make_lane(const Environment& environment, std::unique_ptr<Lane> tcp, LaneSetup setup);

}  // namespace weft::detail::fabric
