// The lane over RDMA. It runs under a failover lane, which gives it a control channel for setting its queue pairs up,
// and which keeps the connection going while it has no rail.
#include "engine/support/assert.hpp"
#include "engine/support/text.hpp"
#include "transports/failover/failover_lane.hpp"
#include "transports/verbs/card_atomics.hpp"
#include "transports/verbs/chunk_dispatcher.hpp"
#include "transports/verbs/routes.hpp"

namespace weft::detail::verbs {
namespace {

class VerbsLane final : public failover::PrimaryLane, ConnectionManager::Client {
 public:
  VerbsLane(const Environment& environment, LaneSetup& setup, ControlChannel& control)
      : environment_(environment),
        control_(control),
        peer_has_gpus_(setup.peer_has_gpus),
        peer_has_card_atomics_(setup.peer_has_card_atomics),
        manager_(environment, setup, control, *this, metrics_) {
    capabilities_ = describe();
  }

  void start(LaneSink& sink) override {
    sink_ = &sink;
    manager_.start();
  }

  void post(Chunk& chunk) override { dispatcher_.post(chunk); }
  void cork(bool is_corked) override { dispatcher_.cork(is_corked); }
  bool abandon(Chunk& chunk) override { return dispatcher_.abandon(chunk); }

  void announce(const Handle& window) override {
    // A peer that is not told asks, so leaving this out is always safe.
    if (manager_.has_rail() && !publisher_.is_ignored()) publisher_.publish(window);
  }

  bool post_atomic(LaneAtomic& atomic) override {
    if (peer_has_card_atomics_) atomics_.add(atomic);
    return peer_has_card_atomics_;
  }

  [[nodiscard]] RdmaMetrics rdma_metrics() const noexcept override { return metrics_; }

  void close() override {
    if (state_ != State::open) return;
    state_ = State::closing;
    loop().defer(start_closing_);
  }

  [[nodiscard]] Rails rails() const noexcept override {
    if (manager_.has_rail()) return Rails::up;
    return manager_.has_tried_all() ? Rails::down : Rails::connecting;
  }

  [[nodiscard]] std::string why_never_up() const override {
    return concat("the peer seems to be on another fabric (", manager_.failures(),
                  "). Name ports that reach each other in WEFT_NET_DEVICES, and on RoCE let UDP port 4791 through");
  }
  [[nodiscard]] std::string why_down() const override {
    return concat("no RDMA rail is left (", manager_.failures(), ")");
  }

  ProtocolViolation on_control(std::uint32_t type, Bytes body) override {
    if (!handle_control(static_cast<ControlType>(type), body)) return failover::malformed_packet;
    return publisher_.is_ignored() ? failover::replies_unread : nullptr;
  }

  void probe_rails() override { manager_.probe_rails(); }
  void drain() override { resources_of(environment_).drain(); }

 private:
  enum class State : std::uint8_t { open, closing, closed };

  [[nodiscard]] EventLoop& loop() const noexcept { return environment_.loop; }

  /// Returns false if the message is malformed.
  bool handle_control(ControlType type, Bytes body) {
    Handle handle;
    std::uint64_t count = 0;
    switch (type) {
      case ControlType::rkey_request:
        if (!take_front(body, handle)) return false;
        publisher_.publish(handle);
        control_.flush_soon();
        return true;
      case ControlType::rkey_reply:
        return on_rkey_reply(body);
      case ControlType::rkey_ack:
        return take_front(body, count) && publisher_.on_acknowledged(count);
      case ControlType::flush_gpu:
        if (!take_front(body, handle)) return false;
        // A failure ends the connection, because no signal may follow data that kernels might not see.
        if (const Error failure = publisher_.flush_gpu(handle)) fail(failure);
        return true;
      default:
        return manager_.on(type, body);
    }
  }

  bool on_rkey_reply(Bytes body) {
    const Ref<const RemoteMemory> reply = rkeys_.on_reply(body);
    if (!reply) return false;
    dispatcher_.on_reply(*reply);
    if (reply->refusal != Refusal::none) atomics_.on_refused(reply->handle);
    atomics_.pump_soon();
    return true;
  }

  // What the queue pairs report.

  void on_packet(Bytes packet) override { sink_->on_frame(packet); }
  void on_send_progress() override { sink_->on_room(); }
  void on_violation(ProtocolViolation violation) override { fail(error_for(violation)); }

  void on_chunk_done(Chunk& chunk, const RemoteMemory& target, ChunkStatus status) override {
    if (status == ChunkStatus::done && chunk.method == with_gpu) {
      const bool is_write = chunk.direction == Direction::write;
      if (is_write && target.needs_gpu_flush != 0) control_.send(ControlType::flush_gpu, bytes_of(chunk.key));
      if (!is_write && chunk.location.is_gpu() && Gpus::get()->needs_rdma_flush(chunk.location.device))
        chunk.failure = Gpus::get()->flush_rdma_writes(chunk.location.device);
    }
    sink_->on_chunk(chunk, chunk.failure ? ChunkStatus::failed : status);
  }

  void on_released(Chunk& chunk) override { sink_->on_released(chunk); }
  void on_atomic(LaneAtomic& atomic, std::optional<LaneAtomic::Outcome> outcome, std::uint64_t before) override {
    atomics_.on_outcome(atomic, outcome, before);
  }
  void on_rkey_refused(const RemoteMemory& target) override { rkeys_.invalidate(target); }
  void on_copy_fallback(const std::string& reason) override {
    sink_->on_fallback("RDMA cannot reach some memory in place, so it is copied: " + reason);
  }

  void on_qps_changed() override {
    dispatcher_.describe(capabilities_.paths);
    capabilities_.routes = routes_over(capabilities_.paths, environment_.gpu_support != nullptr, peer_has_gpus_);
    capabilities_.remarks = manager_.remarks();
    if (state_ != State::closed) sink_->on_change();
    atomics_.pump_soon();
  }

  void on_qp_lost(const std::string& reason) override { sink_->on_path_lost(reason); }

  // Closing.

  void fail(const Error& cause) {
    if (state_ != State::open) return;
    close();
    sink_->on_lost(cause);
  }

  void start_closing() {
    atomics_.close();
    dispatcher_.close();
    manager_.close();
  }

  /// The atomics that the last queue pair has just returned are declined in a deferred call, which has to run first.
  void on_qps_closed() override { loop().defer(finish_closing_); }

  void finish_closing() {
    WEFT_ASSERT(state_ == State::closing);
    state_ = State::closed;
    dispatcher_.close();
    sink_->on_closed();
  }

  Environment environment_;
  ControlChannel& control_;
  const bool peer_has_gpus_;
  const bool peer_has_card_atomics_;
  State state_ = State::open;
  LaneSink* sink_ = nullptr;
  RdmaMetrics metrics_;

  ConnectionManager manager_;
  RkeyCache rkeys_{control_};
  RkeyPublisher publisher_{environment_, control_, manager_, metrics_};
  ChunkDispatcher dispatcher_{loop(), rkeys_, manager_, sink_};
  CardAtomics atomics_{loop(), rkeys_, manager_};

  Deferred start_closing_{Callback::to<&VerbsLane::start_closing>(this)};
  Deferred finish_closing_{Callback::to<&VerbsLane::finish_closing>(this)};
};

}  // namespace

std::unique_ptr<StartingLane> make_lane(const Environment& environment, std::unique_ptr<Lane> tcp, LaneSetup setup) {
  WorkerResources& resources = resources_of(environment);
  return failover::make_lane(
      environment,
      {.backup = std::move(tcp),
       .make_primary =
           [&](ControlChannel& control) { return std::make_unique<VerbsLane>(environment, setup, control); },
       // Sharing the ownership of the resources keeps the completion queues alive for as long as the lane, too.
       .packets = {resources.shared_from_this(), &resources.buffers},
       .is_connecting_side = setup.plan.has_value(),
       .fallback_ban = setup.fallback_ban});
}

}  // namespace weft::detail::verbs
