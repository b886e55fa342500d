// What a device says of a port, in terms that need no libibverbs, and the description that follows from it.
#pragma once

#include "transports/net/address.hpp"
#include "transports/verbs/ports.hpp"

namespace weft::detail::verbs {

/// What a RoCE GID is made from, the most useful first.
enum class GidKind : std::uint8_t { ipv4, ipv6, link_local };
GidKind kind_of(const Gid& gid);

struct GidEntry {
  unsigned index = 0;
  Gid gid{};
  Fabric fabric = Fabric::infiniband;
  std::string interface;
};

enum class PortState : std::uint8_t { down, link_only, active };

struct PortFacts {
  std::string device;
  std::uint8_t number = 1;
  std::string obstacle;  ///< What rules it out whatever its state, or empty.
  PortState state = PortState::down;
  bool is_ethernet = false;
  std::uint16_t lid = 0;
  std::uint8_t mtu = 0;
  std::vector<GidEntry> gids;  ///< The entries of its table that are not empty.
};

/// Chooses the GID, and adds what sysfs knows. `interfaces` give the GID its subnet.
PortDescription describe_port(const PortFacts& facts, std::span<const Interface> interfaces, const Config& config,
                              const std::string& sysfs = "/sys");

/// "rxe0:1 (RoCE v2, 192.0.2.1/24)". Safe on whatever a peer sent.
std::string address_text(const PortAddress& address);

}  // namespace weft::detail::verbs
