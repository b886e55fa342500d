// Which rails a tcp lane uses, and how many paths on each. The connecting side decides.
#pragma once

#include "transports/net/address.hpp"
#include "transports/topology/topology.hpp"

namespace weft::detail::tcp {

struct Rail {
  std::string interface;
  Address address;  ///< The peer's.
  RailHints hints;
  bool was_logged = false;  ///< As one that does not answer.
};

struct RailPlan {
  /// The rail of the address that the user gave comes first. Those after the first `used` are spares.
  std::vector<Rail> rails;
  std::size_t used = 1;
  std::vector<std::string> remarks;
};

/// What the listening side says about rails. A zero is `auto`.
struct RailOffer {
  static constexpr std::size_t max_addresses = 64;
  std::array<Address, max_addresses> addresses{};
  std::uint32_t address_count = 0;
  std::uint16_t paths = 0;
  std::uint16_t max_rails = 0;
};

/// Lists the further addresses of this host, for a connection that arrived at `arrival` on a listener bound to `bound`.
RailOffer offer_rails(const Address& bound, const Address& arrival, const Config& config);
/// Chooses the rails for the connection that began on `socket`.
RailPlan plan_rails(int socket, const RailOffer& offer, const HintTable& hints, Config config);

/// The name of the interface that has this address.
std::string interface_of(const Address& local, std::span<const Interface> interfaces = list_interfaces());

}  // namespace weft::detail::tcp
