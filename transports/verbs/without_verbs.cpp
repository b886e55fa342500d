// Stands for the lane in a build without libibverbs. With no cards, nothing else is asked for.
#include "transports/verbs/support.hpp"

namespace weft::detail::verbs {

bool is_built_in() noexcept { return false; }

std::shared_ptr<CardRegistry> find_cards() { return nullptr; }

std::string why_no_cards() { return "Weft was built without libibverbs. Install libibverbs-dev, and build it again."; }

std::vector<PortDescription> list_ports(CardRegistry& /*cards*/, const Config& /*config*/) { return {}; }

// NOLINTBEGIN(performance-unnecessary-value-param): the signatures are those of the real lane.
std::shared_ptr<WorkerResources> make_worker_resources(EventLoop& /*loop*/, std::shared_ptr<CardRegistry> /*cards*/) {
  return nullptr;
}

std::unique_ptr<StartingLane> make_lane(const Environment& /*environment*/, std::unique_ptr<Lane> /*tcp*/,
                                        LaneSetup /*setup*/) {
  Error{Errc::unreachable, why_no_cards()}.raise();
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace weft::detail::verbs
