// The address that peers are told for a socket that listens on all of this host's.
#pragma once

#include "transports/net/address.hpp"

namespace weft::detail {

/// `bound` itself, unless it is a wildcard, which would lead a peer to its own host. Then it is the address of the
/// first of `preferred_devices` that has one, or else of the default route's interface, of any other, or of loopback.
Address reachable_address(const Address& bound, const std::vector<std::string>& preferred_devices);

}  // namespace weft::detail
