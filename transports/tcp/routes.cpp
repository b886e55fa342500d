// The costs were measured over loopback on an AMD EPYC (Zen 3). A real link adds the same to every route.
#include "transports/tcp/routes.hpp"

#include "transports/api/chunk.hpp"
#include "transports/api/striped_routes.hpp"
#include "transports/tcp/record.hpp"

namespace weft::detail::tcp {
namespace {

constexpr double latency_ns = 7000;
/// A frame is copied once more at each end, but shares its system call with others.
constexpr Cost frame_cost{300, 0.27, 15};
/// A chunk waits for its answer. The kernel pays for each iovec at both ends.
constexpr Cost chunk_cost{2 * latency_ns + 2900, 0.2, 70};
constexpr double divisible_share = 0.2;

}  // namespace

Capabilities describe() {
  return {.name = "tcp",
          .latency_ns = latency_ns,
          .frame_route = "tcp frames",
          .immediate_route = {},
          .frame_cost = frame_cost,
          .cold_ns_per_byte = 0.15,
          .max_frame = max_frame,
          .max_eager = 128 * kib,
          .packed_frame = 127 * kib,
          .has_direct_send = true,
          .has_tallies = true,
          .max_segments = max_iovecs,
          .max_chunk = mib,
          .path_depth = path_depth,
          .path_window = 4 * mib,
          .long_path_depth = long_path_depth,
          .long_path_window = 256 * mib,
          .hurried_chunk = 128 * kib,
          .paths = {},
          .routes = {},
          .remarks = {}};
}

std::vector<Route> routes_over(std::span<const Path> paths) {
  std::vector<Route> routes = striped_routes("tcp", chunk_cost, divisible_share, paths);
  // Small chunks share their system calls if they keep to one socket of a rail, which makes them half as fast again.
  for (std::size_t index = 0, count = routes.size(); index < count; ++index) {
    if (routes[index].is_striped || routes[index].end_rank == 1) continue;
    constexpr double tilt = 1e-9;  // It makes the two lines cross, and moves no other crossing.
    Route narrow = routes[index];
    narrow.end_rank = 1;
    narrow.cost = chunk_cost.widened(chunk_cost.ns_per_byte + tilt, small_operation + 1);
    routes.push_back(std::move(narrow));
  }
  // Frames have one socket and two more copies, so they are no match for a transfer that is worth striping.
  for (Route& route : routes) route.has_trials = !route.is_striped;
  return routes;
}

}  // namespace weft::detail::tcp
