// The one list of the transports that this process has.
#pragma once

#include "transports/api/transport.hpp"

namespace weft::detail {

using TransportFactory = std::unique_ptr<Transport> (*)();
inline constexpr std::size_t max_transports = 16;

/// Appends a transport that lives outside this room. Contexts that are made afterwards have it. Any thread may call,
/// and a second call with the same factory changes nothing.
void register_transport(TransportFactory factory);
std::vector<TransportFactory> registered_transports();

}  // namespace weft::detail
