// What a peer says of itself: explain() and its metrics.
#include "actors/worker/peer.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

std::string describe(const Capabilities& lane) {
  std::string text = concat("lane ", lane.name, ": ");
  if (lane.max_frame != 0) text += concat("latency ", decimal_text(lane.latency_ns / 1000, 2), " us, ");
  text += lane.max_segments == SIZE_MAX
              ? "whole lists at once\n"
              : concat("chunks of up to ", size_text(lane.max_chunk), " and ", lane.max_segments, " segments\n");
  for (const Path& path : lane.paths) {
    if (path.rail.empty()) continue;
    text += concat(
        "  ", path.name, " on ", path.rail, ": ",
        path.is_up ? concat("takes chunks of ", size_text(path.min_chunk), " or more") : "takes no chunks now", "\n");
  }
  for (const std::string& remark : lane.remarks) text += concat("  ", remark, "\n");
  return text;
}

}  // namespace

std::string Peer::explain() const {
  std::string text = concat("endpoint ", name, is_open() ? "" : concat(" (", why_not_open().message(), ")"), "\n");
  text += concat("the peer's worker is named \"", worker_name_, "\"\n");
  text += concat("protocol version ", wire_version, ", ", security_, "\n");
  for (const auto& binding : lanes_) text += describe(binding->lane->capabilities());
  if (may_use_gpus_ && !no_gpu_lane_.empty())
    text += concat("GPU memory is staged, with no lane to map it: ", no_gpu_lane_, "\n");
  for (const std::string& reason : router_.fallbacks()) text += concat("fallback: ", reason, "\n");
  const bool is_link_long = outbox().capabilities().round_trip_ns != 0;
  const RouteSelector& selector = router_.selector();
  return text + selector.describe(may_use_gpus_) + selector.describe(router_.trials().verdicts(), is_link_long);
}

void Peer::add_paths_to(Metrics& total) const {
  for (const auto& binding : lanes_) {
    const Capabilities& lane = binding->lane->capabilities();
    for (std::size_t index = 0; index < lane.paths.size(); ++index) {
      const Path& path = lane.paths[index];
      const PathPicker::Load& load = binding->striper.picker().load(index);
      const bool is_notable = path.is_up || (index != 0 && !path.rail.empty());
      if (load.total_chunks != 0 || (is_notable && binding == lanes_.front())) {
        total.paths.push_back({lane.name, path.rail, path.name, path.is_up, load.total_chunks, load.total_bytes});
      }
    }
  }
}

void Peer::add_totals_to(Metrics& total) const {
  metrics().add_to(total);
  total.messages_received += inbox_.received().operations;
  total.bytes_received += inbox_.received().bytes;
  if (!lanes_.empty()) add_rdma(total.rdma, lanes_.front()->lane->rdma_metrics());
}

void Peer::add_rails_to(Metrics& total) const {
  Metrics own;
  own.paths = last_paths_;
  add_paths_to(own);
  for (const PathMetrics& path : own.paths) {
    auto rail = std::ranges::find_if(
        total.rails, [&](const PathMetrics& known) { return known.lane == path.lane && known.rail == path.rail; });
    if (rail == total.rails.end()) rail = total.rails.insert(rail, {path.lane, path.rail, {}});
    rail->up |= path.up && !has_ended();
    rail->chunks += path.chunks;
    rail->bytes += path.bytes;
  }
}

Metrics Peer::snapshot() const {
  Metrics total;
  total.peer = name;
  total.endpoint_id = metrics().id();
  add_totals_to(total);
  add_paths_to(total);
  total.paths.insert(total.paths.end(), last_paths_.begin(), last_paths_.end());
  return total;
}

}  // namespace weft::detail
