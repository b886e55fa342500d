// The verbs transport: the survey of the cards, and the negotiation of the ports that a lane uses.
#include "transports/verbs/transport.hpp"

#include <filesystem>

#include "engine/support/text.hpp"
#include "transports/verbs/survey.hpp"
#include "transports/verbs/verbs_lane.hpp"
#include "transports/verbs/worker_resources.hpp"

namespace weft::detail::verbs {
namespace {

/// Names the first link that is missing between a card and libibverbs, if the kernel shows a card.
std::vector<std::string> why_cards_are_hidden() {
  std::error_code ignored;
  std::string names;
  for (std::filesystem::directory_iterator card{"/sys/class/infiniband", ignored}, end; card != end;
       card.increment(ignored))
    names += concat(names.empty() ? "" : ", ", card->path().filename().string());
  if (names.empty()) return {};
  const std::string seen = concat("the kernel has ", names, ", but ");
  if (!std::filesystem::exists("/sys/class/infiniband_verbs", ignored))
    return {seen + "offers it to no program", "fix: `modprobe ib_uverbs`"};
  if (const std::string& failure = load_library(); !failure.empty())
    return {seen + failure, "fix: install the packages libibverbs1 and ibverbs-providers, or rdma-core"};
  if (!std::filesystem::exists("/dev/infiniband", ignored))
    return {seen + "/dev/infiniband is missing", "fix: start the container with `--device /dev/infiniband`"};
  return {seen + "libibverbs has no driver for it", "fix: install the package ibverbs-providers"};
}

TransportSurvey survey_cards(const Config& config, const HintTable& hints, CardRegistry* cards) {
  if (cards == nullptr) {
    if (std::vector<std::string> why = why_cards_are_hidden(); !why.empty()) return {false, std::move(why)};
    return {
        false,
        {"there is no RDMA device: /sys/class/infiniband lists none",
         "fix: load the card's kernel driver, such as mlx5_ib, and install ibverbs-providers. A container also needs "
         "/dev/infiniband",
         "fix: to try it without a card, `rdma link add rxe0 type rxe netdev eth0` makes one in software"}};
  }
  return survey_ports(cards->ports(config), hints, config, {locked_memory_limit()});
}

/// An endpoint keeps its rails, so they are chosen near the context's largest region, or else near this thread.
Place place_of_work(Domain& domain) {
  const Domain::Bulk bulk = domain.bulk();
  return bulk.location.is_gpu() ? place_of_pci(Gpus::get()->pci_address(bulk.location.device))
                                : place_of_host(bulk.data);
}

class VerbsNegotiation final : public Negotiation {
 public:
  VerbsNegotiation(const Environment& environment, const PeerInfo& peer, CardRegistry& cards)
      : Negotiation(environment, peer) {
    setup_.ports = usable_ports(cards.ports(environment.config), environment.config);
    measure_distances(setup_.ports, place_of_work(environment.domain));
  }

  HandshakeSection offer() override {
    const Config& config = environment_.config;
    Offer mine{{}, config.allow_fallback ? 1U : 0U, config.has_card_atomics ? 1U : 0U};
    for (const PortDescription& port : setup_.ports) mine.ports.ports[mine.ports.count++] = port.address;
    mine.ports.paths = static_cast<std::uint16_t>(config.paths.value_or(0));
    mine.ports.max_rails = static_cast<std::uint16_t>(config.max_rails.value_or(0));
    return HandshakeSection::of(mine);
  }

  HandshakeSection answer(const HandshakeSection& offer) override {
    const auto theirs = offer.as<Offer>();
    RailPlan plan =
        plan_rails(setup_.ports, theirs.ports, peer_.is_on_this_host, environment_.hints, environment_.config);
    if (!plan.no_rail.empty()) Error{Errc::unreachable, plan.no_rail}.raise();
    setup_.plan = std::move(plan);
    setup_.offer = theirs.ports;
    setup_.peer_has_card_atomics = theirs.has_card_atomics != 0;
    allows_fallback_ &= theirs.allows_fallback != 0;
    return HandshakeSection::of(Answer{environment_.config.has_card_atomics ? 1U : 0U});
  }

  HandshakeSection confirm(const HandshakeSection& answer) override {
    setup_.peer_has_card_atomics = answer.as<Answer>().has_card_atomics != 0;
    return {};
  }

  std::unique_ptr<Lane> make_lane(std::unique_ptr<Lane> tcp) override {
    if (!allows_fallback_) setup_.fallback_ban = {Errc::fallback_forbidden, "WEFT_FALLBACK is error, and "};
    if (!peer_.may_use_tcp) setup_.fallback_ban = {Errc::unreachable, "WEFT_TRANSPORTS leaves tcp out, and "};
    setup_.peer_has_gpus = peer_.has_gpu_driver;
    return verbs::make_lane(environment_, std::move(tcp), std::move(setup_));
  }

 private:
  struct Offer {
    PortOffer ports;
    std::uint32_t allows_fallback = 0;
    std::uint32_t has_card_atomics = 0;
  };
  struct Answer {
    std::uint32_t has_card_atomics = 0;
  };

  LaneSetup setup_;
  bool allows_fallback_ = environment_.config.allow_fallback;
};

class VerbsTransport final : public Transport {
 public:
  VerbsTransport() noexcept : Transport(transport_traits) {}

  void open(const Config& config) override {
    if (CardRegistry::has_devices()) cards_ = std::make_shared<CardRegistry>();
    has_card_atomics_ = cards_ && config.has_card_atomics;
  }
  [[nodiscard]] std::string why_unavailable() const override {
    return cards_ ? ""
                  : "there is no RDMA device. A card needs its kernel driver and the package ibverbs-providers, and a "
                    "container needs /dev/infiniband.";
  }
  [[nodiscard]] TransportSurvey survey(const Config& config, const HintTable& hints) const override {
    return survey_cards(config, hints, cards_.get());
  }
  [[nodiscard]] std::shared_ptr<void> open_worker(EventLoop& loop) const override {
    return cards_ ? std::make_shared<WorkerResources>(loop, cards_) : nullptr;
  }
  [[nodiscard]] bool has_silent_atomics() const noexcept override { return has_card_atomics_; }
  [[nodiscard]] std::unique_ptr<Negotiation> negotiate(const Environment& environment,
                                                       const PeerInfo& peer) const override {
    return std::make_unique<VerbsNegotiation>(environment, peer, *cards_);
  }

 private:
  std::shared_ptr<CardRegistry> cards_;
  bool has_card_atomics_ = false;
};

}  // namespace

std::unique_ptr<Transport> make_transport() { return std::make_unique<VerbsTransport>(); }

}  // namespace weft::detail::verbs
