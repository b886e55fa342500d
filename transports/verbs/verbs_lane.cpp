// The lane over RDMA. It keeps the connection's tcp lane inside it: that carries the packets until a rail is up, tells
// at once of a peer's death, and takes over everything when no rail is left.
#include "engine/support/text.hpp"
#include "transports/verbs/card_atomics.hpp"
#include "transports/verbs/chunk_dispatcher.hpp"
#include "transports/verbs/routes.hpp"

namespace weft::detail::verbs {
namespace {

using namespace std::chrono_literals;

/// With this many packets waiting the lane is busy. Only a peer that asks and never listens can cause far more.
constexpr std::size_t most_waiting = 8, far_too_many_waiting = 16 * 1024;
constexpr auto longest_linger = 400ms;

class VerbsLane final : public StartingLane, public FrameChannel, public DirectAccess, ConnectionManager::Client {
 public:
  VerbsLane(const Environment& environment, std::unique_ptr<Lane> tcp, LaneSetup setup)
      : environment_(environment),
        resources_(resources_of(environment).shared_from_this()),
        without_rails_(std::move(setup.without_rails)),
        is_dialling_(setup.plan.has_value()),
        peer_has_gpus_(setup.peer_has_gpus),
        peer_has_card_atomics_(setup.peer_has_card_atomics),
        tcp_(std::move(tcp)),
        manager_(environment, setup, sender_, *this, metrics_) {
    capabilities_ = describe();
    tcp_->start(tcp_ear_);
    // Where tcp may stand in, a fabric that swallows packets must not use up the time.
    if (is_dialling_) loop().set(verdict_timer_, environment.config.connect_timeout / 4 * (without_rails_ ? 3 : 1));
  }

  void start(LaneSink& sink) override {
    sink_ = &sink;
    loop().defer(catch_up_);
  }

  std::byte* reserve(std::size_t size) override {
    if (sender_.waiting() < most_waiting) return sender_.append(RecordType::frame, size);
    wants_room_ = true;
    return nullptr;
  }

  std::uint64_t commit(Urgency /*urgency*/) override {
    if (!loop().in_turn()) sender_.flush();
    const bool has_left = sender_.left() == sender_.made();
    if (!has_left) owed_mark_ = sender_.made();
    if (reported_mark_ < owed_mark_) sender_.flush_soon();
    return has_left ? 0 : owed_mark_;
  }

  void post(Chunk& chunk) override { dispatcher_.post(chunk); }
  void cork(bool is_corked) override { dispatcher_.cork(is_corked); }
  bool abandon(Chunk& chunk) override { return dispatcher_.abandon(chunk); }

  void announce(const Handle& window) override {
    if (sender_.waiting() < most_waiting && manager_.has_rail()) publisher_.publish(window);
  }

  bool post_atomic(LaneAtomic& atomic) override {
    if (peer_has_card_atomics_) atomics_.add(atomic);
    return peer_has_card_atomics_;
  }

  [[nodiscard]] RdmaMetrics rdma_metrics() const noexcept override { return metrics_; }

  void close() override {
    if (std::exchange(is_closing_, true)) return;
    if (!loss_) sender_.say(RecordType::goodbye);
    loop().defer(start_closing_);
  }

 private:
  class TcpEar final : public LaneSink {
   public:
    explicit TcpEar(VerbsLane& lane) noexcept : lane_(lane) {}

   private:
    bool on_frame(Bytes packet) override {
      lane_.on_packet(packet);
      return true;
    }
    void on_room() override { lane_.sender_.flush_soon(); }
    void on_sent(std::uint64_t mark) override { lane_.sender_.on_tcp_sent(mark); }
    void on_chunk(Chunk& chunk, ChunkStatus status) override {
      lane_.dispatcher_.reclaim(chunk);
      lane_.sink_->on_chunk(chunk, status);
    }
    void on_change() override {
      if (lane_.tcp_stands_in_) lane_.update_capabilities();
    }
    void on_path_lost(const std::string& reason) override {
      if (lane_.tcp_stands_in_) lane_.on_qp_lost(reason);
    }
    void on_fallback(const std::string& reason) override { lane_.on_copy_fallback(reason); }
    void on_lost(const Error& cause) override { lane_.on_tcp_lost(cause, false); }
    void on_unreachable(const Error& cause) override { lane_.on_tcp_lost(cause, true); }
    void on_doubt() override { lane_.probe_rails(); }
    void on_closed() override {
      lane_.is_tcp_closed_ = true;
      lane_.review_end();
    }

    VerbsLane& lane_;
  };

  [[nodiscard]] EventLoop& loop() const noexcept { return environment_.loop; }

  // Packets.

  void on_packet(Bytes packet) override {
    if (is_closing_ || loss_) return;
    const auto handle = [this](RecordType type, Bytes body) { return is_closing_ || loss_ || on_record(type, body); };
    if (!receiver_.take(packet, handle)) return on_offence("sent a malformed packet, or too many out of order");
    if (sender_.waiting() > far_too_many_waiting || publisher_.is_ignored())
      return on_offence("goes on asking, and has left more answers unread than the limit");
    if (receiver_.has_gap()) keep_watch();
  }

  void on_offence(ProtocolViolation violation) override { lose(error_for(violation)); }

  bool on_record(RecordType type, Bytes body) {
    Handle handle;
    std::uint64_t count = 0;
    switch (type) {
      case RecordType::frame:
        if (is_live_) [[likely]] {
          sink_->on_frame(body);
        } else {
          held_.emplace_back(body);
        }
        return is_live_ || is_welcome_;
      case RecordType::rkey_request:
        if (!take_front(body, handle)) return false;
        publisher_.publish(handle);
        sender_.flush_soon();
        return true;
      case RecordType::rkey_reply:
        return on_rkey_reply(body);
      case RecordType::rkey_ack:
        return take_front(body, count) && publisher_.on_acknowledged(count);
      case RecordType::flush_gpu:
        if (!take_front(body, handle)) return false;
        // No signal may follow data that kernels might not see.
        if (const Error failure = publisher_.flush_gpu(handle)) lose(failure);
        return true;
      case RecordType::verdict:
      case RecordType::welcome:
        return on_greeting(type, body);
      case RecordType::no_tcp:
        go_on_without_tcp({Errc::peer_lost, "the network under the tcp connection has died"});
        return true;
      case RecordType::goodbye:
        lose({Errc::closed, "it closed the connection"});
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

  void on_send_progress() override { sender_.flush_soon(); }

  void on_flushed() {
    if (is_closing_) return review_end();
    if (!is_live_) return;
    report_sent();
    if (sender_.waiting() < most_waiting && std::exchange(wants_room_, false)) sink_->on_room();
  }

  void report_sent() {
    if (reported_mark_ >= owed_mark_ || reported_mark_ == sender_.left()) return;
    reported_mark_ = sender_.left();
    sink_->on_sent(reported_mark_);
  }

  // Chunks and atomics.

  void on_chunk_done(Chunk& chunk, const RemoteMemory& target, ChunkStatus status) override {
    if (status == ChunkStatus::done && chunk.method == with_gpu) {
      const bool is_write = chunk.direction == Direction::write;
      if (is_write && target.needs_gpu_flush != 0) sender_.say(RecordType::flush_gpu, bytes_of(chunk.key));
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

  // Setting up.

  void give_verdict() {
    if (!is_dialling_ || std::exchange(has_verdict_, true)) return;
    verdict_timer_.cancel();
    if (!manager_.has_rail()) {
      no_rail_ =
          concat("the peer seems to be on another fabric (", manager_.failures(),
                 "). Name ports that reach each other in WEFT_NET_DEVICES, and on RoCE let UDP port 4791 through");
      if (without_rails_) return lose(make_error(code_of(without_rails_), without_rails_.message(), no_rail_));
    }
    sender_.say(RecordType::verdict, std::as_bytes(std::span{no_rail_}.first(std::min(no_rail_.size(), kib))));
  }

  bool on_greeting(RecordType type, Bytes body) {
    if (is_dialling_ != (type == RecordType::welcome) || std::exchange(is_welcome_, true)) return false;
    if (!is_dialling_) {
      no_rail_ = reason_in(body);
      sender_.say(RecordType::welcome);
    }
    // The lines' own records came first, and are reviewed first.
    loop().defer(go_ahead_);
    return true;
  }

  void go_ahead() {
    has_verdict_ = true;
    on_qps_changed();
    settle(loop(), {});
  }

  /// Tells the sink what has happened since the lane was set up.
  void catch_up() {
    is_live_ = true;
    if (tcp_stands_in_) report_fallback();
    for (const Block& frame : std::exchange(held_, {})) {
      if (!is_closing_) sink_->on_frame(frame.bytes());
    }
    if (loss_) return report_loss();
    on_flushed();
  }

  // Rails that come and go.

  void on_qps_changed() override {
    const bool has_rail = manager_.has_rail();
    if (is_closing_) return review_end();
    if (has_rail || manager_.has_tried_all()) give_verdict();
    if (!is_welcome_ || !has_verdict_ || loss_) return;
    if (has_rail) no_rail_.clear();
    if (!has_rail && no_rail_.empty()) no_rail_ = concat("no RDMA rail is left (", manager_.failures(), ")");
    if (!has_rail && (without_rails_ || tcp_loss_)) {
      return lose(tcp_loss_ ? make_error(Errc::peer_lost, no_rail_, ", and no tcp: ", tcp_loss_.message())
                            : make_error(Errc::peer_lost, without_rails_.message(), no_rail_));
    }
    if (!std::exchange(tcp_stands_in_, !has_rail) && !has_rail && is_live_) report_fallback();
    update_capabilities();
    atomics_.pump_soon();
  }

  void report_fallback() { sink_->on_fallback("tcp stands in for verbs: " + no_rail_); }

  void update_capabilities() {
    dispatcher_.describe(capabilities_.paths, tcp_stands_in_ && !tcp_loss_ && !last_words_);
    capabilities_.routes = tcp_stands_in_
                               ? tcp_->capabilities().routes
                               : routes_over(capabilities_.paths, environment_.gpu_support != nullptr, peer_has_gpus_);
    capabilities_.frame_route = tcp_stands_in_ ? tcp_->capabilities().frame_route : describe().frame_route;
    capabilities_.remarks = manager_.remarks();
    if (tcp_loss_) capabilities_.remarks.push_back("the tcp connection is lost: " + tcp_loss_.message());
    if (sink_ != nullptr) sink_->on_change();
  }

  void on_qp_lost(const std::string& reason) override {
    if (is_live_ && !is_closing_) sink_->on_path_lost(reason);
  }

  /// If the rails are silent too, that is then known by the time that tcp gives up.
  void probe_rails() {
    if (!is_live_ || is_closing_) return;
    for (std::size_t rail = 0; rail < manager_.rails().size(); ++rail) {
      if (const RailQp* qp = manager_.rails()[rail].is_up ? manager_.qp(rail, 0) : nullptr) qp->pair().probe();
    }
  }

  void on_tcp_lost(const Error& cause, bool is_silence) {
    sender_.on_tcp_gone();
    last_words_ = cause;
    if (tcp_stands_in_) update_capabilities();  // It is about to hand its chunks back, and takes no more.
    is_tcp_silent_ = is_silence;
    // This goes ahead of the chunks that are about to be sent again. The peer then stops reading its sockets first, and
    // no old write that is still in one can land on top of a later put.
    if (is_silence && is_live_ && !is_closing_ && manager_.has_rail()) sender_.say(RecordType::no_tcp);
    loop().defer(mourn_tcp_);
  }

  void mourn_tcp() {
    resources_->drain();  // What the peer sent before may still be waiting there.
    if (is_closing_) return review_end();
    if (tcp_loss_ || loss_) return;
    // A socket that was closed means a peer that has gone. Silence may be only that link's.
    if (!is_tcp_silent_ || !manager_.has_rail() || !is_live_) return lose(last_words_);
    go_on_without_tcp(last_words_);
  }

  void go_on_without_tcp(const Error& cause) {
    if (tcp_loss_) return;
    tcp_loss_ = cause;
    sender_.on_tcp_gone();
    tcp_->close();
    keep_watch();
    on_qps_changed();
  }

  void keep_watch() {
    if (watchdog_.is_set()) return;
    packets_at_last_look_ = receiver_.has_gap() ? receiver_.count() : UINT64_MAX;
    loop().set(watchdog_, environment_.config.path_timeout * (tcp_loss_ ? 1 : 8));
  }

  void look() {
    resources_->drain();
    if (receiver_.has_gap() && receiver_.count() == packets_at_last_look_)
      return lose({Errc::peer_lost, "messages were lost together with the path that carried them"});
    // Without tcp, only a request that fails tells of the peer's death.
    if (tcp_loss_ && sender_.carrier() != nullptr) sender_.carrier()->pair().probe();
    if (tcp_loss_ || receiver_.has_gap()) keep_watch();
  }

  // The end.

  void lose(const Error& cause) {
    if (is_closing_ || loss_) return;
    loss_ = cause;
    settle(loop(), cause);
    if (is_live_) report_loss();
  }

  void report_loss() {
    if (is_closing_) return;
    report_sent();  // The peer may be leaving because it has had those very frames.
    close();
    sink_->on_lost(loss_);
  }

  void start_closing() {
    watchdog_.cancel();
    atomics_.close();
    dispatcher_.close();
    manager_.close();
    has_begun_closing_ = true;
    loop().set(linger_timer_, longest_linger);
    review_end();
  }

  void on_qps_closed() override {
    are_qps_closed_ = true;
    review_end();
  }

  /// The tcp lane closes only after the last packets are at the peer, who takes its end for the end of everything.
  void review_end() {
    if (!has_begun_closing_) return;
    const bool is_heard_out = loss_ || (last_words_ && !is_tcp_silent_);
    if (!has_lingered_ && !is_heard_out && !sender_.is_delivered() && linger_timer_.is_set()) {
      PacketQp* carrier = sender_.carrier();
      if (carrier != nullptr && sender_.waiting() == 0 && std::exchange(probed_, carrier) != carrier)
        carrier->pair().probe();
      return;
    }
    if (!std::exchange(has_lingered_, true)) {
      sender_.carry_on(nullptr);
      if (!is_heard_out) sender_.flush();
      sender_.on_tcp_gone();
      tcp_->close();
    }
    if (is_tcp_closed_ && are_qps_closed_) loop().defer(end_);
  }

  void end() {
    if (std::exchange(has_ended_, true)) return;
    dispatcher_.close();
    sink_->on_closed();
  }

  Environment environment_;
  std::shared_ptr<WorkerResources> resources_;
  LaneSink* sink_ = nullptr;
  Error without_rails_;
  bool is_dialling_;
  bool peer_has_gpus_;
  bool peer_has_card_atomics_;
  RdmaMetrics metrics_;

  TcpEar tcp_ear_{*this};
  std::unique_ptr<Lane> tcp_;
  PacketSender sender_{*resources_, *tcp_, Callback::to<&VerbsLane::on_flushed>(this)};
  PacketReceiver receiver_;
  ConnectionManager manager_;
  RkeyCache rkeys_{sender_};
  RkeyPublisher publisher_{environment_, sender_, manager_, metrics_};
  ChunkDispatcher dispatcher_{loop(), *tcp_, rkeys_, manager_, sink_};
  CardAtomics atomics_{loop(), rkeys_, manager_};

  bool wants_room_ = false;
  std::uint64_t owed_mark_ = 0;
  std::uint64_t reported_mark_ = 0;

  bool has_verdict_ = false;
  bool is_welcome_ = false;
  bool is_live_ = false;
  std::vector<Block> held_;  // Frames that came before the lane was started.

  bool tcp_stands_in_ = false;
  std::string no_rail_;
  Error last_words_;  // Of the tcp lane.
  bool is_tcp_silent_ = false;
  Error tcp_loss_;  // Set if the lane goes on without it.
  std::uint64_t packets_at_last_look_ = 0;

  Error loss_;
  bool is_closing_ = false;
  bool has_begun_closing_ = false;
  const PacketQp* probed_ = nullptr;
  bool has_lingered_ = false;
  bool is_tcp_closed_ = false;
  bool are_qps_closed_ = false;
  bool has_ended_ = false;

  Timer verdict_timer_{Callback::to<&VerbsLane::give_verdict>(this)};
  Timer watchdog_{Callback::to<&VerbsLane::look>(this), Timer::Kind::quiet};
  Timer linger_timer_{Callback::to<&VerbsLane::review_end>(this)};
  Deferred go_ahead_{Callback::to<&VerbsLane::go_ahead>(this)};
  Deferred catch_up_{Callback::to<&VerbsLane::catch_up>(this)};
  Deferred mourn_tcp_{Callback::to<&VerbsLane::mourn_tcp>(this)};
  Deferred start_closing_{Callback::to<&VerbsLane::start_closing>(this)};
  Deferred end_{Callback::to<&VerbsLane::end>(this)};
};

}  // namespace

std::unique_ptr<StartingLane> make_lane(const Environment& environment, std::unique_ptr<Lane> tcp, LaneSetup setup) {
  return std::make_unique<VerbsLane>(environment, std::move(tcp), std::move(setup));
}

}  // namespace weft::detail::verbs
