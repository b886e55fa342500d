// Offering ports, and choosing among them.
#include "transports/connect/rdma.hpp"

#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

/// An endpoint keeps its rails, so they are chosen near the context's largest region, or else near this thread.
Place place_of_work(Domain& domain) {
  const Domain::Bulk bulk = domain.bulk();
  return bulk.location.is_gpu() ? place_of_pci(Gpus::get()->pci_address(bulk.location.device))
                                : place_of_host(bulk.data);
}

}  // namespace

RdmaNegotiation::RdmaNegotiation(const Environment& environment)
    : environment_(environment), allows_fallback_(environment.config.allow_fallback) {
  std::string problems;
  for (verbs::PortDescription& port : verbs::list_ports(*environment.cards, environment.config)) {
    if (!verbs::is_allowed(port, environment.config)) continue;
    if (!port.problem.empty()) {
      problems += concat(problems.empty() ? "" : "; ", port.name(), ": ", port.problem);
    } else if (setup_.ports.size() < verbs::PortOffer::max_ports) {
      setup_.ports.push_back(std::move(port));
    }
  }
  if (setup_.ports.empty()) failure_ = problems.empty() ? "WEFT_NET_DEVICES names no RDMA port" : problems;
  verbs::measure_distances(setup_.ports, place_of_work(environment.domain));
}

VerbsOffer RdmaNegotiation::offer() const {
  const Config& config = environment_.config;
  VerbsOffer offer{.ports = {},
                   .no_ports = std::string_view{failure_},
                   .allows_fallback = config.allow_fallback ? 1U : 0U,
                   .has_card_atomics = config.has_card_atomics ? 1U : 0U};
  for (const verbs::PortDescription& port : setup_.ports) offer.ports.ports[offer.ports.count++] = port.address;
  offer.ports.paths = static_cast<std::uint16_t>(config.paths.value_or(0));
  offer.ports.max_rails = static_cast<std::uint16_t>(config.max_rails.value_or(0));
  return offer;
}

VerbsStep RdmaNegotiation::choose(const VerbsOffer& offer, bool is_same_host) {
  if (failure_.empty() && offer.ports.count == 0) failure_ = "at the listening side, " + offer.no_ports.text();
  if (failure_.empty()) {
    setup_.plan = verbs::plan_rails(setup_.ports, offer.ports, is_same_host, environment_.hints, environment_.config);
    failure_ = setup_.plan->no_rail;
  }
  setup_.offer = offer.ports;
  setup_.peer_has_card_atomics = offer.has_card_atomics != 0;
  allows_fallback_ &= offer.allows_fallback != 0;
  return {std::string_view{failure_}, failure_.empty() ? 1U : 0U, environment_.config.has_card_atomics ? 1U : 0U};
}

void RdmaNegotiation::hear(const VerbsStep& choice) {
  if (failure_.empty() && choice.is_chosen == 0) failure_ = "the connecting side says: " + choice.failure.text();
  setup_.peer_has_card_atomics = choice.has_card_atomics != 0;
}

std::unique_ptr<verbs::StartingLane> RdmaNegotiation::make_lane(std::unique_ptr<Lane> tcp, bool allows_tcp,
                                                                bool peer_has_gpus) {
  if (!allows_fallback_) setup_.without_rails = {Errc::fallback_forbidden, "WEFT_FALLBACK is error, and "};
  if (!allows_tcp) setup_.without_rails = {Errc::unreachable, "WEFT_TRANSPORTS leaves tcp out, and "};
  setup_.peer_has_gpus = peer_has_gpus;
  return verbs::make_lane(environment_, std::move(tcp), std::move(setup_));
}

}  // namespace weft::detail
