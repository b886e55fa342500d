// Moves memory that only the peer's own GPU reaches, such as its pinned memory, or virtual memory without a
// shareable handle. This side opens windows on its bytes, and the peer maps those and copies in reverse.
//
// If the peer cannot map this side's memory either, the bytes pass through a bounce buffer on this side's GPU, which
// it can. To a striper the delegator is one more lane. The peer's `GpuServer` is its other end.
#pragma once

#include <memory>

#include "transports/api/gpu_lane.hpp"

namespace weft::detail {

class PeerServices;

struct Delegation {
  static constexpr std::uint64_t max_chunk = 64 * mib;
  static constexpr std::size_t max_segments = 2048;
  /// A chunk takes one request for each of its local regions, and so never more than this.
  static constexpr std::size_t most_requests = max_segments;
};

std::unique_ptr<Lane> make_delegator(PeerServices& peer, GpuLane& gpu_lane);

}  // namespace weft::detail
