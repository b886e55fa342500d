// The fabric transport, as the registry sees it: libfabric's reliable datagrams, for AWS EFA and HPE Slingshot.
#pragma once

#include "transports/api/transport.hpp"

namespace weft::detail::fabric {

inline constexpr Transport::Traits transport_traits{
    .name = "fabric", .role = Transport::Role::over_tcp, .hardware = "EFA or Slingshot card"};
std::unique_ptr<Transport> make_transport();

}  // namespace weft::detail::fabric
