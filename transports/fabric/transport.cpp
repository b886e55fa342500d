// The fabric transport: the survey of a provider's devices, and the negotiation of the rails.
#include "transports/fabric/transport.hpp"

#include <unistd.h>

#include "engine/settings/words.hpp"
#include "engine/support/text.hpp"
#include "transports/fabric/fabric_lane.hpp"
#include "transports/fabric/rail.hpp"

namespace weft::detail::fabric {
namespace {

std::vector<Device> allowed_devices(std::vector<Device> devices, const Config& config) {
  std::erase_if(devices, [&](const Device& device) { return !config.allows_device(device.name); });
  devices.resize(std::min<std::size_t>(devices.size(), CardOffer::max_cards));
  return devices;
}

CardOffer offer_of(std::span<const Device> devices, const Config& config) {
  CardOffer offer{.count = static_cast<std::uint32_t>(devices.size()),
                  .max_rails = static_cast<std::uint32_t>(config.max_rails.value_or(0)),
                  .turn = static_cast<std::uint64_t>(::getpid()),
                  .home = site_of_host(nullptr)};
  std::ranges::transform(devices, offer.sites.begin(), &Device::site);
  return offer;
}

/// For `weft info`.
void explain_choices(std::span<const Device> devices, const Config& config, std::vector<std::string>& lines) {
  const CardOffer offer = offer_of(devices, config);
  const auto explain = [&](const std::string& memory, Site site) {
    const std::vector<RailEnds> rails = CardPlan{offer, offer}.choose(site, site);
    std::vector<std::string> names;
    names.reserve(rails.size());
    for (const RailEnds ends : rails) names.push_back(devices[ends.local].name);
    const Closeness how = closeness(site, offer.sites[rails.front().local]);
    lines.push_back(concat(memory, " uses ", joined(names),
                           how <= Closeness::pci_switches ? " (behind its PCIe switches)"
                           : how <= Closeness::node       ? " (on its NUMA node)"
                                                          : " (no card is known to be on its NUMA node)",
                           rails.size() < devices.size() ? "; the others are spares" : ""));
  };
  std::map<std::uint8_t, std::uint8_t> sockets;
  for (const Device& device : devices) {
    if (device.site.node != 0) sockets[device.site.node] = device.site.socket;
  }
  for (const auto& [node, socket] : sockets)
    explain(concat("this process's memory on NUMA node ", node - 1), {.node = node, .socket = socket});
  for (const ListedGpu& gpu : gpus_of_machine()) explain(concat("GPU ", gpu.site.gpu - 1), gpu.site);
}

class FabricNegotiation final : public Negotiation {
 public:
  FabricNegotiation(const Environment& environment, const PeerInfo& peer, const std::vector<Device>& devices)
      : Negotiation(environment, peer) {
    setup_.devices = allowed_devices(devices, environment.config);
    if (setup_.devices.empty())
      Error{Errc::unreachable, "WEFT_NET_DEVICES names none of the provider's devices"}.raise();
    setup_.has_gpus = environment.gpu_support != nullptr && (devices.front().info->caps & FI_HMEM) != 0;
    mine_ = {.provider = std::string_view{devices.front().provider},
             .has_gpus = setup_.has_gpus ? 1U : 0U,
             .allows_fallback = environment.config.allow_fallback ? 1U : 0U,
             .cards = offer_of(setup_.devices, environment.config)};
    if (const std::optional<std::uint8_t> gpu = environment.domain.main_gpu())
      mine_.cards.home = site_of_gpu(Gpus::get()->pci_address(*gpu));
  }

  HandshakeSection offer() override { return HandshakeSection::of(mine_); }
  HandshakeSection answer(const HandshakeSection& offer) override {
    setup_.plan.is_connecting_side = true;
    agree_with(offer.as<Terms>());
    return HandshakeSection::of(mine_);
  }
  HandshakeSection confirm(const HandshakeSection& answer) override {
    agree_with(answer.as<Terms>());
    return {};
  }

  std::unique_ptr<Lane> make_lane(std::unique_ptr<Lane> tcp) override {
    if (!peer_.may_use_tcp) setup_.fallback_ban = {Errc::unreachable, "WEFT_TRANSPORTS leaves tcp out, and "};
    return fabric::make_lane(environment_, std::move(tcp), std::move(setup_));
  }

 private:
  struct Terms {
    WireText<64> provider;
    std::uint32_t has_gpus = 0;
    std::uint32_t allows_fallback = 0;
    CardOffer cards;
  };

  void agree_with(const Terms& theirs) {
    const std::string provider = mine_.provider.text();
    if (theirs.provider.text() != provider)
      make_error(Errc::unreachable, "libfabric's provider is ", provider, " on one side and ", theirs.provider.text(),
                 " on the other")
          .raise();
    if (provider == "shm" && !peer_.is_on_this_host)
      Error{Errc::unreachable, "libfabric's provider shm reaches only this host"}.raise();
    if (theirs.cards.count == 0 || theirs.cards.count > CardOffer::max_cards)
      Error{Errc::protocol_error, "the peer offers no card, or too many"}.raise();
    CardPlan& plan = setup_.plan;
    plan.mine = mine_.cards;
    plan.theirs = theirs.cards;
    // An interface need not reach every other, so software has no spares.
    if (!drives_cards(provider)) {
      plan.mine.count = plan.theirs.count =
          std::min({std::max({plan.mine.max_rails, plan.theirs.max_rails, 1U}), plan.mine.count, plan.theirs.count});
    }
    setup_.peer_has_gpus = theirs.has_gpus != 0;
    if (mine_.allows_fallback == 0 || (setup_.plan.is_connecting_side && theirs.allows_fallback == 0))
      setup_.fallback_ban = {Errc::fallback_forbidden, "WEFT_FALLBACK is error, and "};
  }

  Terms mine_;
  LaneSetup setup_;
};

class FabricTransport final : public Transport {
 public:
  FabricTransport() noexcept : Transport(transport_traits) {}

  void open(const Config& config) override {
    const std::string named = config.fabric_provider.value_or("");
    const std::string provider = named.empty() ? provider_of_cards() : named;
    if (provider.empty()) return;
    const Result<void> found = attempt([&] { devices_ = find_devices(provider, Gpus::get() != nullptr); });
    if (!found && !named.empty()) {
      make_error(Errc::invalid_setting, "WEFT_FABRIC_PROVIDER is \"", named, "\", but ", found.message(), ". ", remedy)
          .raise();
    }
    problem_ = found.message();
  }
  [[nodiscard]] std::string why_unavailable() const override { return problem_.empty() ? "" : problem_ + "."; }

  [[nodiscard]] TransportSurvey survey(const Config& config, const HintTable& /*hints*/) const override {
    if (problem_ == no_card)
      return {false, {no_card, "fix: to try it without one, set WEFT_FABRIC_PROVIDER to tcp. It needs libfabric.so.1"}};
    if (!problem_.empty()) return {false, {problem_, concat("fix: ", remedy)}};
    TransportSurvey survey{false, {}};
    for (const Device& device : devices_) {
      const bool is_allowed = config.allows_device(device.name);
      survey.is_usable |= is_allowed;
      survey.details.push_back(concat(device.name, ": provider ", device.provider,
                                      (device.info->caps & FI_HMEM) != 0 ? ", takes GPU memory" : "",
                                      is_allowed ? "" : ", left out by WEFT_NET_DEVICES"));
    }
    if (survey.is_usable && drives_cards(devices_.front().provider))
      explain_choices(allowed_devices(devices_, config), config, survey.details);
    if (!survey.is_usable) survey.details.emplace_back("fix: name one in WEFT_NET_DEVICES, or unset that");
    return survey;
  }

  [[nodiscard]] std::shared_ptr<void> open_worker(EventLoop& /*loop*/) const override {
    return devices_.empty() ? nullptr : std::make_shared<Stations>();
  }
  [[nodiscard]] std::unique_ptr<Negotiation> negotiate(const Environment& environment,
                                                       const PeerInfo& peer) const override {
    return std::make_unique<FabricNegotiation>(environment, peer, devices_);
  }

 private:
  static constexpr const char* no_card = "there is no EFA or Slingshot card";
  static constexpr const char* remedy =
      "Install a libfabric that has the provider, and name its folder in LD_LIBRARY_PATH. `fi_info` lists what it "
      "finds";

  std::vector<Device> devices_;
  std::string problem_ = no_card;
};

}  // namespace

std::unique_ptr<Transport> make_transport() { return std::make_unique<FabricTransport>(); }

}  // namespace weft::detail::fabric
