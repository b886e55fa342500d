// The verbs transport, as the registry sees it.
#pragma once

#include "transports/api/transport.hpp"

namespace weft::detail::verbs {

inline constexpr Transport::Traits transport_traits{
    .name = "verbs", .role = Transport::Role::over_tcp, .hardware = "RDMA device"};
std::unique_ptr<Transport> make_transport();

}  // namespace weft::detail::verbs
