// The costs are typical of a 200 Gb/s card, and were not measured on one. Only where their lines cross matters.
#include "transports/api/striped_routes.hpp"
#include "transports/verbs/verbs_lane.hpp"

namespace weft::detail::verbs {
namespace {

constexpr double latency_ns = 1000;
/// A frame is copied at each end.
constexpr Cost frame_cost{250, 0.2, 10};
/// A request for each segment, which the card fetches and acknowledges.
constexpr Cost chunk_cost{2 * latency_ns + 200, 0.04, 50};
/// One queue pair comes close to filling a port.
constexpr double divisible_share = 0.1;

}  // namespace

Capabilities describe() {
  return {.name = "verbs",
          .latency_ns = latency_ns,
          .frame_route = "verbs frames",
          .immediate_route = "verbs card",
          .frame_cost = frame_cost,
          .max_frame = max_record,
          .max_eager = 12 * kib,
          .packed_frame = 16 * kib,
          .has_direct_send = true,
          .has_tallies = true,
          .counts_chunks = true,
          .least_bare_window = UINT64_MAX,
          .max_segments = 1024,
          .long_list_segments = 64,
          .max_chunk = 4 * mib,
          .path_depth = 64,
          .path_window = 4 * mib,
          .paths = {},
          .routes = {},
          .remarks = {}};
}

std::vector<Route> routes_over(std::span<const Path> paths, bool has_gpus, bool peer_has_gpus) {
  const std::vector<Route> on_host = striped_routes("verbs", chunk_cost, divisible_share, paths);
  std::vector<Route> routes = on_host;
  const auto add = [&](KindSet local, KindSet remote) {
    for (Route route : on_host) {
      route.method = with_gpu;
      route.local = local;
      route.remote = remote;
      routes.push_back(std::move(route));
    }
  };
  if (has_gpus) add(gpu_memory, host_memory);
  if (peer_has_gpus) add(host_memory, gpu_memory);
  if (has_gpus && peer_has_gpus) add(gpu_memory, gpu_memory);
  return routes;
}

}  // namespace weft::detail::verbs
