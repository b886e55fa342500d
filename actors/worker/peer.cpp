// A peer's life, from its first handle to its deletion.
#include "actors/staging/delegator.hpp"
#include "actors/staging/stager.hpp"
#include "actors/worker/lane_binding.hpp"
#include "actors/worker/worker_core.hpp"
#include "engine/observe/log.hpp"
#include "transports/shm/shm_lane.hpp"

namespace weft::detail {

Peer::Peer(WorkerCore& owner, Connection connection)
    : executor(*owner.executor),
      domain(owner.domain),
      context(connection.context),
      worker(owner),
      config(owner.config),
      name(std::move(connection.name)),
      worker_name(std::move(connection.worker_name)),
      no_gpu_lane(std::move(connection.no_gpu_lane)),
      is_authenticated(connection.is_authenticated),
      has_shared_frames(connection.lanes.front()->capabilities().has_shared_frames),
      may_copy_now_(config.packing != PackingChoice::always && connection.lanes.front()->direct() != nullptr),
      message_lane_(connection.lanes.front().get()),
      frames_(message_lane_->frames()),
      direct_(message_lane_->direct()),
      frame_pipe(shm::frame_pipe_of(*message_lane_)),
      loop(owner.loop()),
      metrics(owner.tracer.get(), name, ++owner.endpoints_opened),
      outbox(loop, *message_lane_, {&send_queue, &server, &packer}, Callback::to<&Peer::on_idle>(this),
             Callback::to<&Peer::on_replies_unread>(this)),
      send_queue(outbox, connection.message_credit, connection.byte_credit, Callback::to<&Peer::on_idle>(this)),
      inbox(*this),
      inflight(loop, Callback::to<&Peer::on_idle>(this)),
      packer(*this, message_lane_->capabilities().packed_frame),
      server(outbox, domain.keys, message_lane_->capabilities()),
      may_use_gpus_(connection.may_use_gpus) {
  if (may_use_gpus_) connection.lanes.push_back(make_stager(*this));
  for (auto& lane : connection.lanes) lanes_.push_back(std::make_unique<LaneBinding>(*this, std::move(lane)));
  if (GpuLane* lane = gpu_lane()) lanes_.push_back(std::make_unique<LaneBinding>(*this, make_delegator(*this, *lane)));
  select();
  for (const std::string& reason : connection.fallbacks) note_fallback(reason);
  for (const auto& binding : lanes_) binding->lane->start(*binding);
  log(config, LogLevel::info, "connected to ", name, " over ", message_lane_->capabilities().name,
      ", a worker named \"", worker_name, "\"");
  log(config, LogLevel::debug, name, " is endpoint ", metrics.id(), ". Messages below ",
      selection.eager_below(MemoryKind::heap), " bytes go eagerly, on a credit of ", connection.message_credit,
      " messages and ", size_text(connection.byte_credit));
}

Peer::~Peer() = default;

Striper& Peer::striper(std::size_t lane) noexcept { return lanes_[lane]->striper; }

const Lane& Peer::lane(std::size_t index) const noexcept { return *lanes_[index]->lane; }

GpuLane* Peer::gpu_lane() const noexcept {
  for (const auto& binding : lanes_) {
    if (binding->lane->capabilities().name == GpuLane::name) return static_cast<GpuLane*>(binding->lane.get());
  }
  return nullptr;
}

void Peer::cork(bool is_corked) {
  for (const auto& binding : lanes_) binding->lane->cork(is_corked);
}

void Peer::await_kernel_posts() {
  if (worker.device_actor != nullptr) worker.device_actor->track_posts(*this);
}

void Peer::select() {
  std::vector<const Capabilities*> lanes;
  lanes.reserve(lanes_.size());
  for (const auto& binding : lanes_) lanes.push_back(&binding->lane->capabilities());
  selection = RouteSelector{lanes, config};
  metrics.name_routes(*lanes.front());
}

void Peer::note_fallback(const std::string& reason) {
  ++metrics.fallbacks;
  if (std::ranges::find(fallbacks_, reason) != fallbacks_.end() || fallbacks_.size() == 16) return;
  fallbacks_.push_back(reason);
  log_trouble(config, name, ": ", reason);
}

Error Peer::forbidden_fallback() const {
  return make_error(Errc::fallback_forbidden, "WEFT_FALLBACK is error, and ",
                    fallbacks_.empty() ? "the peer cannot map this side's region" : fallbacks_.back());
}

void Peer::LaneBinding::on_path_lost(const std::string& reason) {
  ++peer_.metrics.paths_lost;
  log_trouble(peer_.config, "lost a path to ", peer_.name, ", and goes on without it: ", reason);
}

void Peer::LaneBinding::on_lost(const Error& cause) {
  const bool is_on_purpose = code_of(cause) == Errc::closed;
  const Error named =
      make_error(code_of(cause), is_on_purpose ? "the peer is gone: " : "the peer was lost: ", cause.message());
  if (!peer_.has_ended() && !is_on_purpose) log_trouble(peer_.config, peer_.name, ": ", named.message());
  if (!is_on_purpose && !peer_.has_ended()) peer_.is_ending_by_choice_ = false;
  peer_.end(named, is_on_purpose ? Error{} : named);
}

// Handles.

void Peer::on_first_handle() noexcept {
  ++handles_;
  worker.pin();
}

void Peer::fill_stock() noexcept {
  constexpr std::int64_t more = 1024;
  add_handles(more);
  stock_ += more;
  loop.defer(clear_stock_);  // Nothing comes of the last handle's drop before that turn anyway.
}

void Peer::clear_stock() noexcept {
  if (const std::int64_t stock = std::exchange(stock_, 0); add(-stock) == stock) on_last_dropped();
}

void Peer::drop() noexcept {
  if (const Executor::Dash dash{executor}; dash && stock_ != 0) {
    ++stock_;
    return;
  }
  if (add(-1) == 1) on_last_dropped();
}

void Peer::on_last_dropped() noexcept {
  const std::shared_ptr<WorkerCore> owner = worker.unpin();
  run_after_earlier_posts(executor, [this] { on_handle_dropped(); });
}

void Peer::on_handle_dropped() {
  if (--handles_ != 0) return;
  close();
  review_soon();
}

// Closing.

Error Peer::why_not_open() const {
  if (has_ended()) return cause_;
  return make_error(Errc::closed, has_heard_close_ ? "the peer is closing the connection" : "the endpoint was closed");
}

void Peer::close() {
  if (has_ended()) return;
  is_ending_by_choice_ |= is_open();
  inbox.refuse_announcements();
  begin_closing();
}

void Peer::begin_closing() {
  if (phase_ == Phase::open) {
    phase_ = Phase::closing;
    frame_pipe = nullptr;
    await_kernel_posts();
    loop.set(close_timer_, config.close_timeout);
  }
  review_soon();
}

void Peer::on_close_timeout() {
  log_trouble(config, name, ": the close took longer than WEFT_CLOSE_TIMEOUT, so the connection is cut");
  cut(make_error(
      Errc::timed_out,
      "operations were still in flight, or the peer silent, after WEFT_CLOSE_TIMEOUT. The connection was cut."));
}

void Peer::on_idle() {
  if (phase_ != Phase::open) review_soon();
}

void Peer::cut(const Error& cause) { end({Errc::closed, "the connection was closed: " + cause.message()}, cause); }

void Peer::end(const Error& cause, const Error& verdict) {
  if (has_ended()) return;
  phase_ = Phase::ended;
  frame_pipe = nullptr;
  cause_ = cause;
  verdict_ = verdict;
  // Release: publishes `verdict_` to `published_verdict`. Whoever sees an operation fail below sees this too.
  has_verdict_.store(true, std::memory_order_release);
  if (verdict) ++worker.endpoints_lost;
  if (code_of(cause) == Errc::closed) log(config, LogLevel::info, name, ": ", cause.message());
  close_timer_.cancel();
  outbox.close();
  for (const auto& binding : lanes_) binding->striper.close();
  inflight.end(cause);
  send_queue.end(cause);
  inbox.end(cause);
  gpu_server.end();
  for (const auto& binding : lanes_) binding->lane->close();
}

void Peer::await_end(CloseWaiter& waiter) {
  if (phase_ == Phase::gone) return waiter.on_gone(verdict_);
  close_waiters_.push_back(waiter);
}

void Peer::review() {
  if (phase_ == Phase::closing && inflight.empty() && send_queue.is_idle()) {
    if (!std::exchange(has_sent_close_, true)) outbox.send(Close{});
    if (has_heard_close_ && outbox.is_free()) end(make_error(Errc::closed, "the connection was closed"), {});
  }
  if (phase_ == Phase::ended && holds_ == 0 && std::ranges::all_of(lanes_, &LaneBinding::is_closed)) {
    Metrics paths;
    add_paths_to(paths);
    last_paths_ = std::move(paths.paths);
    for (PathMetrics& path : last_paths_) path.up = false;
    phase_ = Phase::gone;
    metrics.rdma = message_lane_->rdma_metrics();
    message_lane_ = nullptr;
    frames_ = nullptr;
    direct_ = nullptr;
    lanes_.clear();
    while (CloseWaiter* waiter = pop_front(close_waiters_)) waiter->on_gone(verdict_);
    worker.on_peer_gone();  // First, so that the handler can connect in its place.
    if (!is_ending_by_choice_)
      worker.peer_down.tell(*this, verdict_ ? verdict_ : Error{Errc::closed, "the peer closed the connection"});
  }
  if (phase_ == Phase::gone && handles_ == 0 && inbox.empty()) worker.delete_peer(*this);
}

}  // namespace weft::detail
