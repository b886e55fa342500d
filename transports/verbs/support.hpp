// What the rest of Weft sees of RDMA. It names nothing of libibverbs, which a build may lack.
#pragma once

#include <memory>

#include "transports/api/transport.hpp"
#include "transports/verbs/ports.hpp"

namespace weft::detail::verbs {

class CardRegistry;
class WorkerResources;

/// A context's RDMA devices, which are opened when first needed. Null if there is none, and then `why_no_cards` says
/// what to do.
std::shared_ptr<CardRegistry> find_cards();
std::string why_no_cards();
/// False in a build without libibverbs.
bool is_built_in() noexcept;
/// Every port, usable or not.
std::vector<PortDescription> list_ports(CardRegistry& cards, const Config& config);

/// What one worker keeps on the cards.
std::shared_ptr<WorkerResources> make_worker_resources(EventLoop& loop, std::shared_ptr<CardRegistry> cards);
inline WorkerResources& resources_of(const Environment& environment) noexcept {
  return *static_cast<WorkerResources*>(environment.transport_state);
}

struct LaneSetup {
  std::vector<PortDescription> ports;  ///< This side's, in the order of its offer.
  PortOffer offer;                     ///< The listening side's.
  std::optional<RailPlan> plan;        ///< On the connecting side.
  Error fallback_ban;                  ///< Why tcp may not stand in, or empty if it may.
  bool peer_has_gpus = false;
  bool peer_has_card_atomics = false;
};

/// Makes the verbs lane, under a failover lane whose backup is `tcp`: the connection's own lane, not yet started.
std::unique_ptr<StartingLane> make_lane(const Environment& environment, std::unique_ptr<Lane> tcp, LaneSetup setup);

}  // namespace weft::detail::verbs
