// RDMA ports as a device would report them, for tests that have no device.
#pragma once

#include <arpa/inet.h>

#include <stdexcept>

#include "transports/verbs/ports.hpp"

namespace weft::detail::verbs {

/// From an IPv6 address, or from an IPv4 address as RoCE maps it.
inline Gid gid_from(const std::string& text) {
  Gid gid{};
  const std::string ipv6 = text.find(':') == std::string::npos ? "::ffff:" + text : text;
  if (::inet_pton(AF_INET6, ipv6.c_str(), gid.data()) != 1) throw std::invalid_argument(text);
  return gid;
}

/// Active, with an MTU of 4096 and one GID.
inline PortFacts active_port(const std::string& device, Fabric fabric, const std::string& gid) {
  const bool is_ethernet = fabric != Fabric::infiniband;
  PortFacts facts;
  facts.device = device;
  facts.state = PortState::active;
  facts.is_ethernet = is_ethernet;
  facts.lid = is_ethernet ? 0 : 7;
  facts.mtu = 5;
  facts.gids = {{0, gid_from(gid), fabric, is_ethernet ? "eth0" : ""}};
  return facts;
}

}  // namespace weft::detail::verbs
