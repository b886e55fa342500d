// The baseline for bulk transfers: CUDA's own copy between this process's GPU memory and the second one's.
#pragma once

#include "session.hpp"

namespace weft::bench {

enum class Direction : std::uint8_t { put, read };

/// So many runs make one repetition of a bulk case.
constexpr unsigned bulk_runs = 9;

/// The second process's spare memory: where it lies there, and where it is mapped here.
struct PeerSpare {
  Place place;
  std::byte* mapped;
};
const PeerSpare& peer_spare();

/// The seconds for one `cudaMemcpyAsync` and a stream synchronise, verified.
double contiguous_copy(Direction direction, std::size_t size);

}  // namespace weft::bench
