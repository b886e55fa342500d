// Working out how wide a transfer may go, and from what size that pays.
#include "transports/api/striped_routes.hpp"

#include <algorithm>
#include <set>

#include "engine/support/text.hpp"

namespace weft::detail {

std::vector<Route> striped_routes(std::string_view lane, const Cost& chunk_cost, double divisible_share,
                                  std::span<const Path> paths) {
  unsigned put_ranks = 1;
  unsigned read_ranks = 1;
  std::uint64_t min_chunk = 0;
  std::set<unsigned> rails;
  for (const Path& path : paths) {
    if (!path.is_up) continue;
    put_ranks = std::max(put_ranks, path.put_ranks);
    read_ranks = std::max(read_ranks, path.rank + 1);
    min_chunk = std::max(min_chunk, path.min_chunk);
    rails.insert(path.rail_index);
  }
  const auto count_below = [&](unsigned rank) {
    return static_cast<unsigned>(
        std::ranges::count_if(paths, [&](const Path& path) { return path.is_up && path.rank < rank; }));
  };
  if (count_below(put_ranks) == 0) put_ranks = read_ranks;  // With their own paths down, puts take any.

  std::vector<Route> routes;
  for (const Direction direction : {Direction::write, Direction::read}) {
    routes.push_back({concat(lane, " 1 path"), direction, 0, host_memory, host_memory, chunk_cost, 0, put_ranks});
    unsigned widest = 1;
    for (const unsigned ranks : {put_ranks, direction == Direction::read ? read_ranks : put_ranks}) {
      const unsigned count = count_below(ranks);
      if (count <= widest) continue;
      widest = count;
      const double share = (1 - divisible_share) / static_cast<double>(rails.size()) + divisible_share / count;
      // Each width pays for itself once every path gets a chunk of the smallest size.
      const Cost cost = routes.back().cost.widened(chunk_cost.ns_per_byte * share,
                                                   (routes.back().is_striped ? count : 2) * min_chunk);
      routes.push_back(
          {concat(lane, " ", count, " paths"), direction, 0, host_memory, host_memory, cost, 0, ranks, true});
    }
  }
  return routes;
}

}  // namespace weft::detail
