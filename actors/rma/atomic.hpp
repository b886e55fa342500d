// Atomics on a peer's word: this core applies one where the word is mapped, and otherwise the peer's card or worker.
#pragma once

#include "actors/rma/rma_initiator.hpp"

namespace weft::detail {

Future<std::uint64_t> atomic(PeerServices& peer, RmaInitiator& rma, const RemoteSlice& word,
                             const AtomicRequest& request);

}  // namespace weft::detail
