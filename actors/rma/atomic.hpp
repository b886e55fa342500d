// Atomics on a peer's word: by this core where the word is mapped, and otherwise by the peer's worker.
#pragma once

#include <weft/memory.hpp>

#include "transports/api/lane.hpp"

namespace weft::detail {

class Peer;

Future<std::uint64_t> atomic(Peer& peer, const RemoteSlice& word, const AtomicRequest& request);

}  // namespace weft::detail
