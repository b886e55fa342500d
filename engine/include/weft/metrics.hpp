// A snapshot of what an endpoint or a worker has done.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace weft {

/// Work done one way. A message counts at its sender; a rendezvous counts at both ends.
struct ProtocolMetrics {
  /// `eager`, `rendezvous direct`, `rendezvous read`, `rendezvous fragments`, `put`, `read` or `atomic`.
  /// Or `staging`: the bytes of those whose route is `staged`, once more, as they cross between the pinned buffers.
  std::string protocol;
  /// The lane, and how it moved the bytes: `shm ring`, `shm mapped`, `shm pull`, `tcp frames`, `tcp 2 paths`, ...
  /// Empty at the end of a rendezvous that leaves the moving to the other.
  std::string route;
  std::uint64_t operations = 0;
  std::uint64_t bytes = 0;
};

/// Chunks that this side started on one path.
struct PathMetrics {
  std::string lane;
  std::string rail;
  std::string name;
  bool up = false;
  std::uint64_t chunks = 0;
  std::uint64_t bytes = 0;
};

/// What this side asked of RDMA cards. Receives are left out.
struct RdmaMetrics {
  std::uint64_t work_requests = 0;
  std::uint64_t inline_requests = 0;  ///< Those that carried their bytes.
  std::uint64_t doorbells = 0;
  std::uint64_t completions = 0;
  std::uint64_t registrations = 0;  ///< Of the application's memory, each on one device.
  std::uint64_t bytes_copied = 0;   ///< Of unregistered memory, through Weft's own buffers.
};

struct Metrics {
  std::vector<ProtocolMetrics> protocols;  ///< Those used so far.
  std::vector<PathMetrics> paths;          ///< For a worker, those of its open endpoints.
  std::uint64_t messages_received = 0;
  std::uint64_t bytes_received = 0;
  std::uint64_t unexpected_messages = 0;  ///< Held now: arrived, and not yet received.
  std::uint64_t unexpected_bytes = 0;     ///< Their payload held here. An unmatched rendezvous holds none.
  std::uint64_t list_segments = 0;        ///< What was left of puts' and reads' elements after merging neighbours.
  std::uint64_t errors = 0;               ///< Operations that failed after they had started.
  std::uint64_t fallbacks = 0;            ///< Times that a slower way had to stand in. `explain()` says why.
  std::uint64_t paths_lost = 0;
  RdmaMetrics rdma;
  /// Sockets that a worker's listeners dropped because they did not speak Weft's protocol, or not in time.
  std::uint64_t strays_dropped = 0;
  /// Peers that they turned away: for the secret, the version, the settings, or WEFT_MAX_CONNECTIONS.
  std::uint64_t connections_refused = 0;
};

}  // namespace weft
