// The failover lane: its set-up, the switch between its two members, and the order in which they close.
#include "transports/failover/failover_lane.hpp"

#include "engine/runtime/time_share.hpp"
#include "engine/support/assert.hpp"
#include "engine/support/text.hpp"
#include "transports/failover/held_frames.hpp"
#include "transports/failover/packets.hpp"

namespace weft::detail::failover {
namespace {

/// With this many packets unsent, the lane is busy.
constexpr std::size_t busy_packets = 8;
/// Control messages are queued even then. Only a peer that sends requests and never reads causes this many.
constexpr std::size_t flood_packets = 16 * 1024;
constexpr std::uint64_t burst_gap_ns = 20'000;
constexpr std::chrono::milliseconds longest_flush{400};
/// Frames wait for the peer's next turn. With the first amount waiting, the primary lets no more packets come than are
/// allowed already. The backup cannot be held back, so the second amount is delivered out of turn.
constexpr std::size_t enough_held = 512 * kib, most_held = 3 * mib;

class FailoverLane final : public StartingLane, public FrameChannel, public DirectAccess {
 public:
  FailoverLane(const Environment& environment, LaneSetup setup)
      : loop_(environment.loop),
        config_(environment.config),
        is_connecting_side_(setup.is_connecting_side),
        fallback_ban_(std::move(setup.fallback_ban)),
        packets_(std::move(setup.packets)),
        backup_(std::move(setup.backup)),
        primary_(setup.make_primary(sender_)) {
    capabilities_ = primary_->capabilities();
    backup_->start(backup_sink_);
    primary_->start(primary_sink_);
    // If the backup may stand in, a fabric that swallows packets must leave most of the timeout unused.
    if (is_connecting_side_) loop_.set(rail_timer_, config_.connect_timeout / 4 * (fallback_ban_ ? 3 : 1));
  }

  void start(LaneSink& sink) override {
    WEFT_ASSERT(state_ == State::settled);
    sink_ = &sink;
    loop_.defer(go_live_);
  }

  std::byte* reserve(std::size_t size) override {
    if (is_busy()) {
      wants_room_ = true;
      return nullptr;
    }
    if (announced_) primary_->announce(std::exchange(announced_, {}));
    return sender_.append_record(RecordType::frame, size);
  }

  std::uint64_t commit(Urgency urgency) override {
    if (!loop_.in_turn() && !is_in_burst(urgency)) sender_.flush();
    const bool has_left = sender_.sent() == sender_.made();
    if (!has_left) owed_mark_ = sender_.made();
    if (reported_mark_ < owed_mark_) sender_.flush_soon();
    return has_left ? 0 : owed_mark_;
  }

  [[nodiscard]] bool moves_chunks_alone() const noexcept override {
    return active_ == on_primary && primary_->moves_chunks_alone();
  }

  [[nodiscard]] RailSet rails_for(const Chunk& whole) override {
    return active_ == on_primary && !is_closing() ? primary_->rails_for(whole) : all_rails;
  }

  void post(Chunk& chunk) override {
    const MemberPath path = member_paths_[chunk.path];
    if (is_closing()) return reject(chunk, ChunkStatus::dropped);
    // The chunk's route was chosen while the primary was up, and needs something that only the primary can do.
    if (path.holder == on_backup && chunk.method != host_method) return reject(chunk, ChunkStatus::unusable);
    chunk.failover_state = path.holder;
    chunk.path = path.index;
    path.holder == on_primary ? primary_->post(chunk) : backup_->post(chunk);
  }

  bool abandon(Chunk& chunk) override {
    chunk.is_abandoned = true;
    if (chunk.failover_state == rejected) return true;
    return chunk.failover_state == on_primary ? primary_->abandon(chunk) : backup_->abandon(chunk);
  }

  void cork(bool is_corked) override { primary_->cork(is_corked); }
  /// It waits for the frame, since a window whose frame finds no room or credit ends at once.
  void announce(const Handle& window) override { announced_ = window; }
  bool post_atomic(LaneAtomic& atomic) override { return primary_->post_atomic(atomic); }
  [[nodiscard]] RdmaMetrics rdma_metrics() const noexcept override { return primary_->rdma_metrics(); }

  void close() override {
    if (is_closing()) return;
    WEFT_ASSERT(state_ >= State::settled);
    state_ = State::flushing;
    watchdog_.cancel();
    primary_->hold_back(false);
    primary_->close();
    if (!loss_) sender_.send_record(RecordType::goodbye);
    sender_.flush_soon();  // Its callback goes on with the closing.
    loop_.set(flush_timer_, longest_flush);
  }

 private:
  /// The lane goes through these in order. The listening side skips `proposed`, and an early `close` skips `live`.
  enum class State : std::uint8_t {
    connecting,  ///< The connecting side waits for a rail, and the listening side for `ready`.
    proposed,    ///< `ready` has been sent.
    agreed,      ///< `ready` or `accepted` has come, so frames may follow. They are held.
    settled,     ///< The handshake has its result, and `start` is due.
    live,
    flushing,  ///< It is closing, and waits for its last packets to be acknowledged.
    stopping,  ///< It waits for both members to close.
    closed,
  };
  enum class BackupState : std::uint8_t {
    up,
    ended,      ///< It reports that the peer has gone.
    silent,     ///< It reports that its network has gone silent, which may spare the primary's.
    abandoned,  ///< The lane goes on without it.
  };
  /// A posted chunk's `failover_state`.
  enum Holder : std::uint8_t { on_primary, on_backup, rejected };

  struct MemberPath {
    Holder holder;
    std::uint32_t index;  ///< Among that member's own paths.
  };

  /// Hears one member. Each frame of a member is a packet.
  class MemberSink final : public LaneSink {
   public:
    MemberSink(FailoverLane& lane, Holder member) noexcept : lane_(lane), is_primary_(member == on_primary) {}
    std::vector<std::uint32_t> lane_paths;  ///< For each path of the member, its index in the failover lane.

   private:
    bool on_frame(Bytes packet) override {
      lane_.on_packet(packet);
      return true;
    }
    void on_room() override { lane_.sender_.flush_soon(); }
    void on_chunk(Chunk& chunk, ChunkStatus status) override {
      chunk.path = lane_paths[chunk.path];
      lane_.sink_->on_chunk(chunk, status);
    }
    void on_released(Chunk& chunk) override { lane_.sink_->on_released(chunk); }
    // Only the primary's chunks are counted. The backup counts in other units.
    void on_landed(std::uint32_t tally, std::uint64_t amount) override {
      if (is_primary_ && lane_.state_ == State::live) lane_.sink_->on_landed(tally, amount);
    }
    void on_fallback(const std::string& reason) override { lane_.sink_->on_fallback(reason); }
    void on_closed() override {
      WEFT_ASSERT(lane_.open_members_ != 0);
      --lane_.open_members_;
      lane_.continue_closing();
    }
    void on_sent(std::uint64_t mark) override { lane_.sender_.on_backup_sent(mark); }  // The primary has no marks.
    void on_change() override {
      if (is_primary_) return lane_.on_rails_changed();
      if (lane_.active_ == on_backup) lane_.update_capabilities();
    }
    void on_path_lost(const std::string& reason) override {
      if (lane_.state_ == State::live && (is_primary_ || lane_.active_ == on_backup)) lane_.sink_->on_path_lost(reason);
    }
    void on_lost(const Error& cause) override { on_end(BackupState::ended, cause); }
    void on_unreachable(const Error& cause) override { on_end(BackupState::silent, cause); }
    void on_end(BackupState how, const Error& cause) {
      is_primary_ ? lane_.fail(cause) : lane_.on_backup_lost(how, cause);
    }
    /// If the rails are silent too, probing them at this point makes that known by the time that the backup gives up.
    void on_doubt() override {
      if (lane_.state_ == State::live) lane_.primary_->probe_rails();
    }

    FailoverLane& lane_;
    const bool is_primary_;
  };

  void advance(State from, State to) noexcept {
    WEFT_ASSERT(state_ == from);
    state_ = to;
  }
  [[nodiscard]] bool is_closing() const noexcept { return state_ >= State::flushing; }
  [[nodiscard]] bool has_ended() const noexcept { return is_closing() || loss_; }
  [[nodiscard]] bool is_busy() const noexcept { return sender_.waiting() >= busy_packets; }
  [[nodiscard]] bool has_rail() const noexcept { return primary_->rails() == PrimaryLane::Rails::up; }
  [[nodiscard]] bool has_abandoned_backup() const noexcept { return backup_state_ == BackupState::abandoned; }
  [[nodiscard]] const std::string& backup_name() const noexcept { return backup_->capabilities().name; }

  // Packets.

  /// Whether a frame closely follows one that has not left yet, so that it may wait to share a packet with the next.
  bool is_in_burst(Urgency urgency) noexcept {
    if (sender_.link() == nullptr || !sender_.link()->has_just_sent()) return false;
    const std::uint64_t now = rough_time_ns();
    const bool is_close = now - std::exchange(committed_at_ns_, now) < burst_gap_ns;
    return is_close && urgency == Urgency::may_wait && sender_.waiting() <= busy_packets / 2;
  }

  void on_packet(Bytes packet) {
    // It may say that the peer is leaving, and bring the acknowledgement of the last frames that it has had.
    if (reported_mark_ < owed_mark_ && state_ == State::live) {
      sender_.count_sent();
      report_sent();
    }
    if (has_ended()) return;
    const auto handle = [this](RecordType type, Bytes body) {
      return has_ended() || coming_loss_ ? nullptr : on_record(type, body);
    };
    if (const ProtocolViolation violation = receiver_.receive(packet, handle)) return fail(error_for(violation));
    if (sender_.waiting() > flood_packets) return fail(error_for(replies_unread));
    if (receiver_.has_gap()) arm_watchdog();
  }

  ProtocolViolation on_record(RecordType type, Bytes body) {
    switch (type) {
      case RecordType::frame:
        if (state_ < State::agreed) return malformed_packet;
        state_ == State::live&& held_.empty() && has_turn() ? deliver(body) : hold(body);
        return nullptr;
      case RecordType::ready:
        if (is_connecting_side_ || state_ != State::connecting) return malformed_packet;
        no_rail_ = reason_in(body);
        sender_.send_record(RecordType::accepted);
        return agree();
      case RecordType::accepted:
        return state_ == State::proposed ? agree() : malformed_packet;
      case RecordType::backup_lost:
        abandon_backup(make_error(Errc::peer_lost, "the network under the ", backup_name(), " connection has died"));
        return nullptr;
      case RecordType::goodbye:
        fail_after_frames({Errc::closed, "it closed the connection"});
        return nullptr;
      default:
        return primary_->on_control(
            static_cast<std::uint32_t>(type) - static_cast<std::uint32_t>(RecordType::first_control), body);
    }
  }

  void on_flushed() {
    if (state_ != State::live) return continue_closing();
    report_sent();
    offer_room();
  }

  void report_sent() {
    if (reported_mark_ >= owed_mark_ || reported_mark_ == sender_.sent()) return;
    reported_mark_ = sender_.sent();
    sink_->on_sent(reported_mark_);
  }

  // Taking turns. One poll of a card finds the packets of all peers, so the time is counted here.

  /// Begins the peer's slice, if this turn of the loop has not yet.
  bool has_turn() noexcept {
    if (share_.is_waiting()) return false;
    if (std::exchange(last_turn_, loop_.turns()) != loop_.turns()) share_.begin();
    return true;
  }

  void deliver(Bytes frame) {
    sink_->on_frame(frame);
    if (loop_.in_turn()) share_.spend(frame.size());
  }

  void hold(Bytes frame) {
    held_.push(frame);
    if (state_ != State::live) return;
    if (held_.bytes() >= enough_held) primary_->hold_back(true);
    deliver_down_to(most_held);
    if (!share_.is_waiting()) loop_.defer(take_turn_);
  }

  void deliver_down_to(std::size_t bytes) {
    while (held_.bytes() > bytes && !is_closing()) deliver(held_.pop());
  }

  void offer_room() {
    if (!wants_room_ || is_busy() || !has_turn()) return;
    wants_room_ = false;
    sink_->on_room();
    share_.check();
  }

  void take_turn() {
    if (state_ != State::live || !has_turn()) return;
    offer_room();
    // At least one frame, so that what this side sends cannot starve what it receives.
    for (bool may_go_on = true; may_go_on && !held_.empty() && !is_closing(); may_go_on = !share_.is_waiting())
      deliver(held_.pop());
    if (held_.bytes() < enough_held) primary_->hold_back(false);
    if (!held_.empty()) return;
    loop_.set(trim_held_, std::chrono::seconds{1});
    if (coming_loss_) fail(coming_loss_);
  }

  // Chunks that neither member takes.

  void reject(Chunk& chunk, ChunkStatus status) {
    chunk.failover_state = rejected;
    rejections_.emplace_back(&chunk, status);
    loop_.defer(complete_rejected_);
  }

  void complete_rejected() {
    for (const auto& [chunk, status] : std::exchange(rejections_, {})) sink_->on_chunk(*chunk, status);
  }

  // Setting up.

  /// The connecting side decides whether the connection begins on a rail, begins on the backup, or fails.
  void propose() {
    advance(State::connecting, State::proposed);
    rail_timer_.cancel();
    if (!has_rail()) {
      no_rail_ = primary_->why_never_up();
      if (fallback_ban_) return fail(make_error(code_of(fallback_ban_), fallback_ban_.message(), no_rail_));
    }
    sender_.send_record(RecordType::ready, no_rail_);
  }

  ProtocolViolation agree() {
    state_ = State::agreed;
    // The primary may have deferred work on the control messages that came just before, and that has to run first.
    loop_.defer(finish_setup_);
    return nullptr;
  }

  void finish_setup() {
    advance(State::agreed, State::settled);
    on_rails_changed();
    settle(loop_, {});
  }

  /// Tells the sink what has happened since the set-up.
  void go_live() {
    if (is_closing()) return;
    advance(State::settled, State::live);
    if (active_ == on_backup) report_fallback();
    share_.begin();
    deliver_down_to(0);
    loss_ ? report_loss() : on_flushed();
  }

  // Switching between the members.

  void on_rails_changed() {
    if (is_closing()) return continue_closing();
    if (coming_loss_) return fail(coming_loss_);
    const PrimaryLane::Rails rails = primary_->rails();
    if (is_connecting_side_ && state_ == State::connecting && rails != PrimaryLane::Rails::connecting) propose();
    if (state_ < State::settled || loss_) return;
    if (rails == PrimaryLane::Rails::up) {
      no_rail_.clear();
      active_ = on_primary;
      return update_capabilities();
    }
    // Where the backup may not stand in, it still carries the packets that set a spare rail up.
    if (rails == PrimaryLane::Rails::connecting && fallback_ban_ && no_rail_.empty() && !has_abandoned_backup())
      return update_capabilities();
    if (no_rail_.empty()) no_rail_ = primary_->why_down();
    if (has_abandoned_backup())
      return fail(make_error(Errc::peer_lost, no_rail_, ", and no ", backup_name(), ": ", backup_loss_.message()));
    if (fallback_ban_) return fail(make_error(Errc::peer_lost, fallback_ban_.message(), no_rail_));
    if (std::exchange(active_, on_backup) == on_primary && state_ == State::live) report_fallback();
    update_capabilities();
  }

  void report_fallback() {
    sink_->on_fallback(concat(backup_name(), " stands in for ", capabilities_.name, ": ", no_rail_));
  }

  /// Only the active member's paths are up. The backup's paths are not listed before they are first needed.
  void update_capabilities() {
    for (Path& path : capabilities_.paths) path.is_up = false;
    const Capabilities& active = active_ == on_primary ? primary_->capabilities() : backup_->capabilities();
    std::vector<std::uint32_t>& indices = active_ == on_primary ? primary_sink_.lane_paths : backup_sink_.lane_paths;
    const bool takes_chunks = active_ == on_primary || backup_state_ == BackupState::up;
    for (std::uint32_t index = 0; takes_chunks && index < active.paths.size(); ++index) {
      if (index == indices.size()) {
        indices.push_back(static_cast<std::uint32_t>(member_paths_.size()));
        member_paths_.push_back({active_, index});
        capabilities_.paths.emplace_back();
      }
      capabilities_.paths[indices[index]] = active.paths[index];
    }
    capabilities_.routes = active.routes;
    capabilities_.frame_route = active.frame_route;
    capabilities_.remarks = primary_->capabilities().remarks;
    if (has_abandoned_backup())
      capabilities_.remarks.push_back(concat("the ", backup_name(), " connection is lost: ", backup_loss_.message()));
    if (sink_ != nullptr) sink_->on_change();
  }

  // Losing the backup.

  void on_backup_lost(BackupState state, const Error& cause) {
    if (backup_state_ != BackupState::up) return;
    backup_state_ = state;
    backup_loss_ = cause;
    sender_.detach_backup();
    if (active_ == on_backup) update_capabilities();  // The backup is about to return its chunks, and takes no more.
    // This record goes ahead of the chunks that are about to be posted again. The peer then stops reading its sockets
    // first, so that no old write which still lies in one can land on top of a later put.
    if (state == BackupState::silent && state_ == State::live && has_rail())
      sender_.send_record(RecordType::backup_lost);
    loop_.defer(handle_backup_loss_);
  }

  void handle_backup_loss() {
    primary_->drain();  // The peer's last frames, and its goodbye, may have come over a rail.
    if (is_closing()) return continue_closing();
    if (has_abandoned_backup() || loss_ || coming_loss_) return;
    const bool may_go_on = backup_state_ == BackupState::silent && sender_.link() != nullptr && state_ == State::live;
    may_go_on ? abandon_backup(backup_loss_) : fail_after_frames(backup_loss_);
  }

  void abandon_backup(Error cause) {
    if (std::exchange(backup_state_, BackupState::abandoned) == BackupState::abandoned) return;
    backup_loss_ = std::move(cause);
    sender_.detach_backup();
    backup_->close();
    arm_watchdog();
    on_rails_changed();
  }

  // The watchdog runs while the packets have a gap, and for good once the backup is gone.

  void arm_watchdog() {
    if (watchdog_.is_set()) return;
    gap_at_last_check_ = receiver_.has_gap() ? receiver_.delivered() : UINT64_MAX;
    loop_.set(watchdog_, config_.path_timeout * (has_abandoned_backup() ? 1 : 8));
  }

  void check_progress() {
    primary_->drain();
    if (receiver_.has_gap() && receiver_.delivered() == gap_at_last_check_)
      return fail({Errc::peer_lost, "messages were lost together with the path that carried them"});
    // Without the backup, only a request that fails reveals the peer's death.
    if (has_abandoned_backup() && sender_.link() == nullptr) return fail(backup_loss_);
    if (has_abandoned_backup()) sender_.link()->probe();
    if (has_abandoned_backup() || receiver_.has_gap()) arm_watchdog();
  }

  // Closing.

  /// A loss during the set-up fails the handshake. One between that and `start` is reported when the lane goes live.
  void fail(const Error& cause) {
    if (state_ == State::live) deliver_down_to(0);
    if (has_ended()) return;
    loss_ = coming_loss_ ? coming_loss_ : cause;
    settle(loop_, loss_);
    if (state_ == State::live) report_loss();
  }

  /// The peer has gone, and its last frames still take their turns.
  void fail_after_frames(const Error& cause) {
    if (state_ != State::live || held_.empty()) return fail(cause);
    coming_loss_ = cause;
  }

  void report_loss() {
    if (is_closing()) return;
    sender_.count_sent();
    report_sent();  // The peer may be leaving because it has had those very frames.
    close();
    sink_->on_lost(loss_);
  }

  /// The peer takes the end of the backup for the end of everything, so the backup closes after the last packets.
  void continue_closing() {
    if (state_ == State::flushing) {
      const bool is_peer_gone = loss_ || backup_state_ == BackupState::ended;
      if (!is_peer_gone && !sender_.is_delivered() && flush_timer_.is_set()) return request_acknowledgement();
      state_ = State::stopping;
      sender_.set_link(nullptr);  // What no link has acknowledged gets a last chance on the backup.
      if (!is_peer_gone) sender_.flush();
      sender_.detach_backup();
      backup_->close();
    }
    if (state_ == State::stopping && open_members_ == 0) loop_.defer(finish_closing_);
  }

  /// A link need not report the acknowledgement of its last packets unless it is probed.
  void request_acknowledgement() {
    PacketLink* link = sender_.link();
    if (link != nullptr && sender_.waiting() == 0 && std::exchange(probed_link_, link) != link) link->probe();
  }

  void finish_closing() {
    advance(State::stopping, State::closed);
    complete_rejected();
    sink_->on_closed();
  }

  EventLoop& loop_;
  const Config& config_;
  const bool is_connecting_side_;
  const Error fallback_ban_;
  State state_ = State::connecting;
  LaneSink* sink_ = nullptr;

  // Each of these refers only to those above it.
  std::shared_ptr<PacketPool> packets_;
  MemberSink backup_sink_{*this, on_backup};
  MemberSink primary_sink_{*this, on_primary};
  std::unique_ptr<Lane> backup_;
  PacketSender sender_{loop_, *packets_, *backup_->frames(), Callback::to<&FailoverLane::on_flushed>(this)};
  std::unique_ptr<PrimaryLane> primary_;

  PacketReceiver receiver_;
  HeldFrames held_;
  std::uint64_t last_turn_ = UINT64_MAX;
  std::uint64_t gap_at_last_check_ = 0;
  bool wants_room_ = false;      // `reserve` has failed, so `on_room` is due.
  std::uint64_t owed_mark_ = 0;  // The last that `commit` has returned. Marks count packets.
  std::uint64_t reported_mark_ = 0;
  std::uint64_t committed_at_ns_ = 0;
  Handle announced_;

  Holder active_ = on_primary;
  std::vector<MemberPath> member_paths_;  // One for each path in the capabilities.
  PoolVector<std::pair<Chunk*, ChunkStatus>> rejections_;
  std::string no_rail_;  // Why the primary has no rail, while it has none.
  BackupState backup_state_ = BackupState::up;
  Error backup_loss_;

  Error coming_loss_;
  Error loss_;
  const PacketLink* probed_link_ = nullptr;
  unsigned open_members_ = 2;

  Timer rail_timer_{Callback::to<&FailoverLane::propose>(this)};
  Timer watchdog_{Callback::to<&FailoverLane::check_progress>(this), Timer::Kind::quiet};
  Timer flush_timer_{Callback::to<&FailoverLane::continue_closing>(this)};
  Deferred finish_setup_{Callback::to<&FailoverLane::finish_setup>(this)};
  Deferred go_live_{Callback::to<&FailoverLane::go_live>(this)};
  Deferred complete_rejected_{Callback::to<&FailoverLane::complete_rejected>(this)};
  Deferred handle_backup_loss_{Callback::to<&FailoverLane::handle_backup_loss>(this)};
  Deferred finish_closing_{Callback::to<&FailoverLane::finish_closing>(this)};
  Deferred take_turn_{Callback::to<&FailoverLane::take_turn>(this)};
  TimeShare share_{loop_, &take_turn_};
  Timer trim_held_{Callback::to<&HeldFrames::trim>(&held_), Timer::Kind::quiet};
};

}  // namespace

std::unique_ptr<StartingLane> make_lane(const Environment& environment, LaneSetup setup) {
  return std::make_unique<FailoverLane>(environment, std::move(setup));
}

}  // namespace weft::detail::failover
