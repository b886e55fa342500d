// The tcp transport. Its lane takes over the handshake's own socket, so the handshake makes it, and only the survey is
// left to do here.
#include "transports/tcp/transport.hpp"

#include "engine/support/text.hpp"
#include "transports/net/address.hpp"
#include "transports/topology/sysfs.hpp"

namespace weft::detail::tcp {
namespace {

class TcpTransport final : public Transport {
 public:
  TcpTransport() noexcept : Transport({.name = "tcp", .role = Role::bootstrap}) {}

  [[nodiscard]] TransportSurvey survey(const Config& config, const HintTable& hints) const override {
    TransportSurvey found{true, {}};
    bool reaches_other_hosts = false;
    for (const Interface& interface : list_interfaces()) {
      reaches_other_hosts |= !interface.address.is_loopback();
      const DeviceDescription device = describe_interface(interface.name);
      const std::string address = interface.address.text();
      found.details.push_back(
          concat(interface.name, " ", address.substr(0, address.rfind(':')),
                 device.link_gbps > 0 ? concat(", ", decimal_text(device.link_gbps, 0), " Gb/s") : "", ": ",
                 config.allows_device(device.name) ? hints_for(device, hints, config).reason
                                                   : "left out by WEFT_NET_DEVICES"));
    }
    if (!reaches_other_hosts) found.details.emplace_back("only loopback is up, so no other host can be reached");
    return found;
  }
  [[nodiscard]] std::unique_ptr<Negotiation> negotiate(const Environment& /*environment*/,
                                                       const PeerInfo& /*peer*/) const override {
    return nullptr;
  }
};

}  // namespace

std::unique_ptr<Transport> make_transport() { return std::make_unique<TcpTransport>(); }

}  // namespace weft::detail::tcp
