// The futures of `Endpoint::close` and `Endpoint::closed`.
#pragma once

#include "actors/peer/peer_services.hpp"

namespace weft::detail {

Future<void> close(PeerServices& peer, Lifecycle& lifecycle);
Future<void> closed(PeerServices& peer, Lifecycle& lifecycle);

}  // namespace weft::detail
