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

class VerbsNegotiation final : public Negotiation {
 public:
  VerbsNegotiation(const Environment& environment, const PeerInfo& peer, CardRegistry& cards)
      : Negotiation(environment, peer) {
    setup_.ports = usable_ports(cards.ports(environment.config), environment.config);
    setup_.mine = offer_of(setup_.ports, environment.config);
  }

  HandshakeSection offer() override {
    const Config& config = environment_.config;
    return HandshakeSection::of(Offer{setup_.mine, config.allow_fallback ? 1U : 0U, config.has_card_atomics ? 1U : 0U});
  }

  HandshakeSection answer(const HandshakeSection& theirs) override {
    setup_.is_connecting_side = true;
    allows_fallback_ &= take(theirs).allows_fallback != 0;
    Config config = environment_.config;
    narrow_to_peer(config, setup_.theirs.paths, setup_.theirs.max_rails);
    for (const PortDescription& port : setup_.ports)
      setup_.hints.push_back(hints_for(port.device, environment_.hints, config));
    return offer();
  }

  HandshakeSection confirm(const HandshakeSection& theirs) override {
    take(theirs);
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

  Offer take(const HandshakeSection& section) {
    const auto theirs = section.as<Offer>();
    setup_.theirs = theirs.ports;
    setup_.peer_has_card_atomics = theirs.has_card_atomics != 0;
    const RailMap& map =
        setup_.map.emplace(setup_.mine, theirs.ports, setup_.is_connecting_side, peer_.is_on_this_host);
    if (map.rails().empty()) Error{Errc::unreachable, map.no_rail()}.raise();
    return theirs;
  }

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
