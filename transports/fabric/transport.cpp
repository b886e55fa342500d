// The fabric transport: the survey of a provider's devices, and the negotiation of the rails.
#include "transports/fabric/transport.hpp"

#include <unistd.h>

#include "engine/support/text.hpp"
#include "transports/fabric/fabric_lane.hpp"
#include "transports/fabric/rail.hpp"

namespace weft::detail::fabric {
namespace {

/// Every card of these fabrics reaches every other, so each side chooses by itself: near its main GPU, or else near
/// this thread. Returns how many of the devices, which it sorts, to use by default.
std::size_t choose_devices(std::vector<Device>& devices, const Environment& environment) {
  std::erase_if(devices, [&](const Device& device) { return !environment.config.allows_device(device.name); });
  if (devices.empty()) Error{Errc::unreachable, "WEFT_NET_DEVICES names none of the provider's devices"}.raise();
  const std::optional<std::uint8_t> gpu = environment.domain.main_gpu();
  return sort_by_distance(devices, gpu ? place_of_pci(Gpus::get()->pci_address(*gpu)) : place_of_host(nullptr));
}

class FabricNegotiation final : public Negotiation {
 public:
  FabricNegotiation(const Environment& environment, const PeerInfo& peer, const std::vector<Device>& devices)
      : Negotiation(environment, peer) {
    setup_.devices = devices;
    const std::size_t usual = choose_devices(setup_.devices, environment);
    setup_.has_gpus = environment.gpu_support != nullptr && (devices.front().info->caps & FI_HMEM) != 0;
    const std::size_t most = std::min<std::size_t>(environment.config.max_rails.value_or(most_rails), most_rails);
    mine_ = {.provider = std::string_view{devices.front().provider},
             .most_rails = static_cast<std::uint32_t>(std::min(setup_.devices.size(), most)),
             .wanted_rails = static_cast<std::uint32_t>(environment.config.max_rails.value_or(usual)),
             .has_gpus = setup_.has_gpus ? 1U : 0U,
             .allows_fallback = environment.config.allow_fallback ? 1U : 0U};
  }

  HandshakeSection offer() override { return HandshakeSection::of(mine_); }
  HandshakeSection answer(const HandshakeSection& offer) override {
    setup_.is_connecting_side = true;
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
    std::int32_t process = ::getpid();
    std::uint32_t most_rails = 0;
    std::uint32_t wanted_rails = 0;
    std::uint32_t has_gpus = 0;
    std::uint32_t allows_fallback = 0;
  };

  void agree_with(const Terms& theirs) {
    const std::string provider = mine_.provider.text();
    if (theirs.provider.text() != provider)
      make_error(Errc::unreachable, "libfabric's provider is ", provider, " on one side and ", theirs.provider.text(),
                 " on the other")
          .raise();
    // Within a process that provider shares its mappings, and one endpoint that closes unmaps them under the other.
    if (provider == "shm" && (!peer_.is_on_this_host || theirs.process == mine_.process))
      Error{Errc::unreachable, "libfabric's provider shm reaches only other processes on this host"}.raise();
    if (theirs.most_rails == 0) Error{Errc::protocol_error, "the peer offers no rail"}.raise();
    setup_.devices.resize(
        std::min({std::max({mine_.wanted_rails, theirs.wanted_rails, 1U}), mine_.most_rails, theirs.most_rails}));
    setup_.peer_has_gpus = theirs.has_gpus != 0;
    if (mine_.allows_fallback == 0 || (setup_.is_connecting_side && theirs.allows_fallback == 0))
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
    if (!survey.is_usable) survey.details.emplace_back("fix: name one in WEFT_NET_DEVICES, or unset that");
    return survey;
  }

  [[nodiscard]] std::shared_ptr<void> open_worker(EventLoop& /*loop*/) const override {
    return devices_.empty() ? nullptr : std::make_shared<SharedStations>();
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
