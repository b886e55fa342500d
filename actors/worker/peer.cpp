// Putting a connection together, and taking it apart.
#include "actors/worker/peer.hpp"

#include "actors/staging/software_lane.hpp"
#include "actors/worker/worker_core.hpp"
#include "engine/observe/log.hpp"

namespace weft::detail {
namespace {

GpuLane* find_gpu_lane(const Connection& connection) noexcept {
  for (const auto& lane : connection.lanes) {
    if (lane->capabilities().name == GpuLane::name) return static_cast<GpuLane*>(lane.get());
  }
  return nullptr;
}

}  // namespace

Peer::Peer(WorkerCore& worker, Connection connection, std::uint64_t endpoint_id)
    : PeerServices({*worker.executor, worker.domain, worker.config, worker.tracer.get(), endpoint_id,
                    std::move(connection.name), connection.context, *connection.lanes.front()},
                   *this),
      worker_(worker),
      worker_name_(std::move(connection.worker_name)),
      no_gpu_lane_(std::move(connection.no_gpu_lane)),
      security_(std::move(connection.security)),
      may_use_gpus_(connection.may_use_gpus),
      gpu_lane_(find_gpu_lane(connection)),
      send_queue_(*this, router_, connection.message_credit, connection.byte_credit),
      inbox_(*this, *connection.lanes.front()->frames(), router_, worker.messages),
      rma_(*this, *connection.lanes.front(), router_, send_queue_) {
  if (may_use_gpus_) connection.lanes.push_back(make_stager(router_));
  if (gpu_lane_ != nullptr) connection.lanes.push_back(make_delegator(*this, *gpu_lane_));
  for (auto& lane : connection.lanes) lanes_.push_back(std::make_unique<LaneBinding>(*this, std::move(lane)));
  router_.update_routes();
  for (const std::string& reason : connection.fallbacks) router_.note_fallback(reason);
  for (const auto& binding : lanes_) binding->lane->start(*binding);
  log(config, LogLevel::info, "connected to ", name, " over ", outbox().capabilities().name, ", a worker named \"",
      worker_name_, "\"");
  log(config, LogLevel::debug, name, " is endpoint ", endpoint_id, ". Messages below ",
      router_.selector().eager_below(MemoryKind::heap), " bytes go eagerly, on a credit of ", connection.message_credit,
      " messages and ", size_text(connection.byte_credit));
}

GpuQueue& Peer::gpu() const noexcept { return worker_.gpu(); }
const CompletionBoard& Peer::gpu_board() const noexcept { return worker_.context->gpu_support->board(); }

void Peer::track_kernel_posts() {
  if (worker_.device_actor != nullptr) worker_.device_actor->track_posts(*this);
}

void Peer::on_first_handle() noexcept {
  ++handle_spans_;
  worker_.pin();
}

void Peer::on_last_handle() noexcept {
  const std::shared_ptr<WorkerCore> keep_alive = worker_.unpin();
  run_after_earlier_posts(executor, [this] { on_handles_dropped(); });
}

void Peer::on_handles_dropped() {
  if (--handle_spans_ != 0) return;
  if (!is_kept_open_) lifecycle().close_as_dropped();
  lifecycle().review_soon();
}

void Peer::stop_keeping_open() {
  is_kept_open_ = false;
  if (handle_spans_ == 0) lifecycle().close_when_done();
}

void Peer::on_ended(const Error& cause) {
  if (*lifecycle().outcome()) ++worker_.endpoints_lost;
  router_.close();
  rma_.inflight().end(cause);
  send_queue_.end(cause);
  inbox_.end(cause);
  gpu_server_.end();
  early_signals_.end();
  for (const auto& binding : lanes_) binding->lane->close();

  using Ending = LossReporter::Ending;
  Ending ending = lifecycle().was_dropped() ? Ending::dropped : Ending::closed_here;
  if (lifecycle().was_closed_by_peer()) ending = Ending::closed_by_peer;
  if (code_of(cause) != Errc::closed) ending = Ending::lost;
  worker_.losses.on_peer_ended(name, ending, cause);
}

bool Peer::try_release_lanes() {
  if (!std::ranges::all_of(lanes_, &LaneBinding::is_closed)) return false;
  Metrics paths;
  add_paths_to(paths);
  last_paths_ = std::move(paths.paths);
  for (PathMetrics& path : last_paths_) path.up = false;
  metrics().rdma = lanes_.front()->lane->rdma_metrics();
  gpu_lane_ = nullptr;
  outbox().release_lane();
  lanes_.clear();
  router_.remove_lanes();
  return true;
}

void Peer::on_gone(const Error& peer_down) { worker_.on_peer_gone(*this, peer_down); }

void Peer::delete_if_unused() {
  constexpr std::uint64_t own_bytes = 16 * kib;
  const std::uint64_t left = inbox_.empty() ? 0 : own_bytes + inbox_.bytes_held();
  worker_.connection_counts.left_unreceived += left - std::exchange(left_unreceived_, left);
  if (handle_spans_ == 0 && inbox_.empty()) worker_.delete_peer(*this);
}

void Peer::LaneBinding::on_landed(std::uint32_t tally, std::uint64_t bytes) {
  if (const ProtocolViolation violation = peer_.early_signals_.on_landed(tally, bytes))
    peer_.lifecycle().on_lost(error_for(violation));
}

void Peer::LaneBinding::on_change() {
  peer_.router_.update_routes();
  striper.on_change();
}

void Peer::LaneBinding::on_path_lost(const std::string& reason) {
  ++peer_.metrics().paths_lost;
  log_trouble(peer_.config, "lost a path to ", peer_.name, ", and goes on without it: ", reason);
}

void Peer::LaneBinding::on_closed() {
  is_closed = true;
  peer_.lifecycle().review_soon();
}

}  // namespace weft::detail
