// The costs were measured over loopback on an AMD EPYC (Zen 3). A real link adds the same to every route.
#include "transports/tcp/routes.hpp"

#include <algorithm>
#include <set>

#include "engine/text.hpp"

namespace weft::detail::tcp {
namespace {

constexpr double latency_ns = 7000;
/// A frame is copied once more at each end, but shares its system call with others.
constexpr Cost frame_cost{300, 0.27, 15};
/// A chunk waits for its answer. The kernel pays for each iovec at both ends.
constexpr Cost chunk_cost{2 * latency_ns + 1000, 0.2, 70};
/// The share of a socket's cost that further sockets on its rail can take over.
constexpr double divisible_share = 0.2;

}  // namespace

Capabilities describe() {
  return {.name = "tcp",
          .latency_ns = latency_ns,
          .frame_route = "tcp frames",
          .immediate_route = {},
          .frame_cost = frame_cost,
          .max_frame = max_frame,
          .max_eager = 128 * kib,
          .packed_frame = 127 * kib,
          .has_direct_send = true,
          .max_segments = max_iovecs,
          .max_chunk = mib,
          .path_depth = path_depth,
          .path_window = 4 * mib,
          .paths = {},
          .routes = {},
          .remarks = {}};
}

std::vector<Route> routes_over(std::span<const Path> paths, std::span<const PathRole> roles) {
  unsigned put_ranks = 1;
  unsigned read_ranks = 1;
  std::uint64_t min_chunk = 0;
  std::set<unsigned> rails;
  for (std::size_t index = 0; index < paths.size(); ++index) {
    if (!paths[index].is_up) continue;
    put_ranks = std::max<unsigned>(put_ranks, roles[index].paths);
    read_ranks = std::max(read_ranks, paths[index].rank + 1);
    min_chunk = std::max(min_chunk, paths[index].min_chunk);
    rails.insert(roles[index].rail);
  }
  const auto count_below = [&](unsigned rank) {
    return static_cast<unsigned>(
        std::ranges::count_if(paths, [&](const Path& path) { return path.is_up && path.rank < rank; }));
  };
  if (count_below(put_ranks) == 0) put_ranks = read_ranks;  // With their own paths down, puts take any.

  std::vector<Route> routes;
  for (const Direction direction : {Direction::write, Direction::read}) {
    routes.push_back({"tcp 1 path", direction, 0, host_memory, host_memory, chunk_cost, 0, put_ranks});
    unsigned widest = 1;
    for (const unsigned ranks : {put_ranks, direction == Direction::read ? read_ranks : put_ranks}) {
      const unsigned count = count_below(ranks);
      if (count <= widest) continue;
      widest = count;
      const double share = (1 - divisible_share) / static_cast<double>(rails.size()) + divisible_share / count;
      // Each width pays for itself once every path gets a chunk of the smallest size.
      const Cost cost = routes.back().cost.widened(chunk_cost.ns_per_byte * share,
                                                   (routes.back().is_striped ? count : 2) * min_chunk);
      routes.push_back({concat("tcp ", count, " paths"), direction, 0, host_memory, host_memory, cost, 0, ranks, true});
    }
  }
  return routes;
}

}  // namespace weft::detail::tcp
