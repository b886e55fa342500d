// What a peer says of itself: explain() and its metrics.
#include "actors/peer/attachment.hpp"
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
  text += concat("the peer's worker is named \"", worker_name, "\"\n");
  text +=
      concat("protocol version ", terms.version, terms.has(Feature::secret) ? ", secret proved\n" : ", no secret\n");
  for (const auto& attachment : lanes_) text += describe(attachment->lane->capabilities());
  if (may_use_gpus_ && !no_gpu_lane.empty())
    text += concat("GPU memory is staged, with no lane to map it: ", no_gpu_lane, "\n");
  for (const std::string& reason : fallbacks_) text += concat("fallback: ", reason, "\n");
  return text + selection.describe(may_use_gpus_);
}

void Peer::add_paths_to(Metrics& metrics) const {
  for (const auto& attachment : lanes_) {
    const Capabilities& lane = attachment->lane->capabilities();
    for (std::size_t index = 0; index < lane.paths.size(); ++index) {
      const Path& path = lane.paths[index];
      const PathPicker::Load& load = attachment->striper.picker().load(index);
      const bool is_notable = path.is_up || (index != 0 && !path.rail.empty());
      if (load.total_chunks != 0 || (is_notable && attachment == lanes_.front())) {
        metrics.paths.push_back({lane.name, path.rail, path.name, path.is_up, load.total_chunks, load.total_bytes});
      }
    }
  }
}

void Peer::add_totals_to(Metrics& metrics) const {
  tallies.add_to(metrics);
  if (message_lane_ != nullptr) add_rdma(metrics.rdma, message_lane_->rdma_metrics());
}

Metrics Peer::metrics() const {
  Metrics metrics;
  metrics.peer = name;
  metrics.endpoint_id = tallies.id();
  add_totals_to(metrics);
  add_paths_to(metrics);
  metrics.paths.insert(metrics.paths.end(), last_paths_.begin(), last_paths_.end());
  return metrics;
}

}  // namespace weft::detail
