// Moves GPU memory that no lane can reach through pinned buffers, over whichever lane moves host memory.
//
// To a striper it is one more lane, so transfers are cut for it and several chunks are on their way at once: while one
// crosses, the next is gathered and the one before is scattered. For GPU memory at the peer, this side opens a window
// on its buffer and asks the peer's `GpuServer` to read or fill it.
#pragma once

#include <memory>

#include "transports/api/lane.hpp"

namespace weft::detail {

class TransferRouter;

struct Staging {
  /// Chunks that one side may have in flight.
  static constexpr unsigned depth = 16;
  static constexpr std::uint64_t max_chunk = 4 * mib;
  static constexpr std::size_t max_segments = 4096;
  /// A write this small travels in the request, which saves a round trip.
  static constexpr std::uint64_t most_carried = 16 * kib;
};

std::unique_ptr<Lane> make_stager(TransferRouter& router);

}  // namespace weft::detail
