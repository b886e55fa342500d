// What a lane says about itself: limits, paths, and the cost of each way that it can move bytes.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

#include "engine/memory/key.hpp"

namespace weft::detail {

enum class Direction : std::uint8_t { write, read };

constexpr Access access_for(Direction direction) noexcept {
  return direction == Direction::write ? Access::write : Access::read;
}

/// An estimate of time, linear in bytes and in list segments.
struct Cost {
  double fixed_ns = 0;
  double ns_per_byte = 0;
  double ns_per_segment = 0;

  bool operator==(const Cost&) const = default;
  [[nodiscard]] double at(double bytes, double segments = 1) const noexcept {
    return fixed_ns + ns_per_byte * bytes + ns_per_segment * segments;
  }
  [[nodiscard]] Cost plus(double more_fixed_ns) const noexcept {
    return {fixed_ns + more_fixed_ns, ns_per_byte, ns_per_segment};
  }
  /// The cost of the same work on more paths: lower for each byte, and with a fixed part that makes the two lines cross
  /// at `break_even` bytes.
  [[nodiscard]] Cost widened(double lower_ns_per_byte, std::uint64_t break_even) const noexcept {
    const double start_ns = (ns_per_byte - lower_ns_per_byte) * (static_cast<double>(break_even) - 0.5);
    return {fixed_ns + start_ns, lower_ns_per_byte, ns_per_segment};
  }
};

class KindSet {
 public:
  constexpr KindSet(std::initializer_list<MemoryKind> kinds) noexcept {
    for (const MemoryKind kind : kinds) bits_ |= 1U << static_cast<unsigned>(kind);
  }
  bool operator==(const KindSet&) const = default;
  [[nodiscard]] constexpr bool has(MemoryKind kind) const noexcept {
    return ((bits_ >> static_cast<unsigned>(kind)) & 1U) != 0;
  }

 private:
  unsigned bits_ = 0;
};
inline constexpr KindSet host_memory{MemoryKind::heap, MemoryKind::shared};
inline constexpr KindSet gpu_memory{MemoryKind::cuda};

/// One way for a lane to move chunks.
struct Route {
  std::string name;
  Direction direction;
  std::uint8_t method;  ///< The lane's own number, handed back to it in each chunk.
  KindSet local;
  KindSet remote;
  Cost cost;
  /// The route may use the paths whose rank is in this range.
  unsigned first_rank = 0;
  unsigned end_rank = 1;
  /// Whether a transfer is cut so that all those paths get a share. If not, it is cut only at the lane's limits.
  bool is_striped = false;
  /// The route is taken whatever it costs: a setting asks for it, or it alone needs nothing of the peer.
  bool is_forced = false;
  /// The route always works, so it stands in where another fails, as frames do for host memory.
  bool is_last_resort = false;
  /// The route depends on more than the kinds of memory. It goes ahead of all others if `BulkLane::suits` says yes.
  bool is_conditional = false;
  /// A chunk on this route may have a `PagePlan` in place of segments.
  bool takes_pages = false;
  /// With more bytes than this under way to the peer, frames are taken to be faster whatever the costs say.
  std::uint64_t most_under_way = UINT64_MAX;
  /// The route promises nothing that frames do not, so real transfers may be timed both ways, and take the faster.
  bool has_trials = false;

  bool operator==(const Route&) const = default;
  /// Whether even a rendezvous that fetches may take frames instead.
  [[nodiscard]] bool may_be_left() const noexcept { return most_under_way != UINT64_MAX; }
};

/// One socket, queue pair or core that moves chunks, on one rail.
struct Path {
  std::string name;
  std::string rail;
  unsigned rank = 0;  ///< Its place among its rail's paths.
  std::uint64_t min_chunk = 0;
  bool is_up = false;
  unsigned rail_index = 0;
  unsigned put_ranks = 0;  ///< The paths of its rail with a rank below this serve puts too, and the rest only reads.
};

/// A bit for each `Path::rail_index`.
using RailSet = std::uint64_t;
inline constexpr RailSet all_rails = UINT64_MAX;
constexpr RailSet rail_bit(std::size_t rail) noexcept { return RailSet{1} << (rail % 64); }

/// From this round trip on, a link is long: what is in flight on it follows its measured rate.
inline constexpr std::uint64_t long_round_trip_ns = 1'000'000;

struct Capabilities {
  std::string name;
  double latency_ns = 0;  ///< Of a small frame, one way.
  /// The quickest so far if the link is long, and otherwise 0. It falls without a call of `on_change`.
  std::uint64_t round_trip_ns = 0;

  std::string frame_route;      ///< What moving bytes in frames is called.
  std::string immediate_route;  ///< What `copy_now`, `atomic_now` or `post_atomic` are called, if the lane has them.
  Cost frame_cost;              ///< Without the latency. It includes the copies into and out of the frame.
  /// What each byte of an eager message costs beyond that, as both its copies usually meet memory outside the cache.
  double cold_ns_per_byte = 0;
  std::size_t max_frame = 0;
  std::size_t max_eager = 0;     ///< The largest payload that may share a frame with its headers.
  std::size_t packed_frame = 0;  ///< The frame size at which a long stream flows best.
  /// Whether frames lie in shared memory, where the peer's core reads them in place.
  bool has_shared_frames = false;
  /// Whether the peer has shown that it could read this process without Weft.
  bool is_peer_trusted = false;
  /// Whether a send can go straight into a receive buffer that the peer has named.
  bool has_direct_send = false;
  /// Whether the peer's sink is told of the writes that have a tally.
  bool has_tallies = false;
  /// If so: whether a card lands them, in GPU memory too. Each then counts as 1 byte, and some may go untold.
  bool counts_chunks = false;
  /// Below this size, copying a buffer that lies in no region costs less than registering it for the peer.
  std::uint64_t least_bare_window = 0;

  /// Whether the paths are cores. A transfer that fits their caches is then dealt out in the same way each time, so
  /// that a buffer which is used again is found where it was left.
  bool has_caching_paths = false;
  /// Whether `BulkLane::rails_for` has to be asked.
  bool chooses_rails = false;

  std::size_t max_segments = 0;  ///< In one chunk.
  /// The fewest segments in a chunk of a long list, so that the cost of starting each chunk is spread over enough.
  std::size_t long_list_segments = 0;
  std::uint64_t max_chunk = 0;
  unsigned path_depth = 0;        ///< Chunks in flight on one path.
  std::uint64_t path_window = 0;  ///< Bytes in flight that keep one path busy.
  /// A long path may have this many chunks and bytes in flight instead, if its rate calls for them.
  unsigned long_path_depth = 0;
  std::uint64_t long_path_window = 0;
  /// While the loop is hurried, chunks have this size and few are in flight. 0 if that would help nothing.
  std::uint64_t hurried_chunk = 0;

  std::vector<Path> paths;  ///< Only ever grows, so an index stays good.
  std::vector<Route> routes;
  std::vector<std::string> remarks;  ///< For `explain()`.
};

}  // namespace weft::detail
