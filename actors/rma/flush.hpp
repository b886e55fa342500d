// `Endpoint::flush`: it waits for the earlier one-sided operations, and for the peer to confirm the earlier messages.
#pragma once

#include "actors/rma/rma_initiator.hpp"

namespace weft::detail {

Future<void> flush(PeerServices& peer, RmaInitiator& rma);

}  // namespace weft::detail
