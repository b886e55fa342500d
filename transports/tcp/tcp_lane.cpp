// The tcp lane: the sequence of numbered records that carries frames, and what happens when a socket dies or joins.
#include "transports/tcp/tcp_lane.hpp"

#include "engine/support/assert.hpp"
#include "engine/support/text.hpp"
#include "transports/tcp/keep_alive.hpp"
#include "transports/tcp/routes.hpp"
#include "transports/tcp/socket_watchdog.hpp"

namespace weft::detail::tcp {
namespace {

using namespace std::chrono_literals;

/// With this many bytes unsent, frames are sent without delay, and if the socket is full the lane is busy.
constexpr std::uint64_t most_unsent = 512 * kib;
/// After receiving this many bytes of frames with nothing to send back, the lane acknowledges them in a pong.
constexpr std::uint64_t most_unacknowledged = 512 * kib;
/// A frame that follows a send this closely, with no turn between, is part of a burst and may wait for the next.
constexpr auto burst_gap = 20us;
/// A chunk of this size is worth a system call of its own.
constexpr std::uint64_t least_sent_alone = 256 * kib;
constexpr auto longest_linger = 1s;
/// A handshake that was slower than this has more likely met a busy peer than so long a link.
constexpr std::uint64_t longest_round_trip_ns = 500'000'000;

class TcpLane final : public Lane, public FrameChannel, PathSocket::Owner, KeepAlive::Owner {
 public:
  TcpLane(const Environment& environment, LaneSetup setup)
      : environment_(environment),
        token_(setup.token),
        join_registry_(std::move(setup.join_registry)),
        is_encrypted_(setup.session != nullptr),
        dialer_(std::move(setup.dialer)) {
    capabilities_ = describe();
    set_round_trip(std::min(setup.round_trip_ns, longest_round_trip_ns));
    const std::uint64_t min_chunk = setup.paths.empty() ? 128 * kib : setup.paths.front().join.role.min_chunk;
    install({{{0, 0}, {min_chunk, 0, 0, 1}}, {std::move(setup.message_socket), std::move(setup.session)}});
    for (JoinedSocket& path : setup.paths) install(std::move(path));
    send_frames_on(0);
    describe_paths();
    if (join_registry_) (*join_registry_)[token_].take = std::bind_front(&TcpLane::on_joined_socket, this);
  }

  ~TcpLane() override {
    if (join_registry_) join_registry_->erase(token_);
  }

  void start(LaneSink& sink) override {
    sink_ = &sink;
    for_each_socket([](Slot& slot) { slot.socket->activate(); });
    keep_alive_.start();
    if (dialer_) dialer_->start(std::bind_front(&TcpLane::on_joined_socket, this));
  }

  std::byte* reserve(std::size_t size) override {
    if (is_busy()) {
      wants_room_ = true;
      return nullptr;
    }
    return append(Record::Type::frame, size);
  }

  std::uint64_t commit(Urgency urgency) override {
    EventLoop& loop = environment_.loop;
    bool may_wait = loop.in_turn();
    if (!may_wait && urgency == Urgency::may_wait && loop.turns() == sent_in_turn_) {
      may_wait = gathered_ != 0 || Clock::now() - sent_at_ < burst_gap;
    }
    if ((!may_wait || log_.unsent() >= most_unsent) && !frame_socket_->is_blocked()) {
      frame_socket_->flush();
      note_sent();
    }
    const bool is_gathering = log_.unsent() != 0;
    gathered_ = is_gathering ? gathered_ + (loop.in_turn() ? 0 : 1) : 0;
    const bool has_left = !is_gathering && frame_socket_->held() == 0;
    if (is_gathering || owes_report_) frame_socket_->flush_soon();
    owes_report_ |= !has_left;
    return has_left ? 0 : log_.written();
  }

  void post(Chunk& chunk) override {
    PathSocket& socket = *slots_[chunk.path].socket;
    // In a stream of small chunks, the next turn sends many in one system call. Their futures need that turn anyway.
    const bool may_wait = environment_.loop.in_turn() || (chunk.range.bytes < least_sent_alone && socket.is_busy());
    socket.post(chunk);
    arm_watchdog();
    if (!may_wait && !socket.is_blocked()) socket.flush();
  }

  bool abandon(Chunk& chunk) override {
    chunk.is_abandoned = true;
    if (PathSocket* socket = slots_[chunk.path].socket.get()) socket->abandon(chunk);
    return true;
  }

  void close() override {
    if (state_ != State::open) return;
    state_ = State::closing;
    append(Record::Type::goodbye, 0);
    environment_.loop.defer(start_closing_);
  }

 private:
  /// open -> closing -> closed. The loss of the peer leads through `peer_lost` instead, which does not linger.
  enum class State : std::uint8_t { open, closing, peer_lost, closed };

  struct Slot {
    std::unique_ptr<PathSocket> socket;
    std::uint32_t epoch = 0;
    SocketWatchdog watchdog;
    Clock::time_point joined_at = Clock::now();
    bool has_been_proven = false;
  };
  /// Writes whose socket has died. The peer may still read them from its end, on top of a later put, so they complete
  /// only when it reports that end closed.
  struct UnfencedWrites {
    SocketId socket;
    List<Chunk> chunks;
  };

  /// On a long link, one numbered record at a time is timed until its acknowledgement.
  struct TimedRecord {
    std::uint32_t number;
    Clock::time_point made_at;
  };

  [[nodiscard]] bool is_up(std::uint32_t index) const noexcept { return index < slots_.size() && slots_[index].socket; }

  [[nodiscard]] bool is_proven(std::size_t index) const noexcept {
    return slots_[index].socket && slots_[index].socket->is_proven();
  }

  template <class Visit>
  void for_each_socket(Visit visit) {
    for (Slot& slot : slots_) {
      if (slot.socket) visit(slot);
    }
  }

  // Frames and the other numbered records.

  [[nodiscard]] bool is_busy() const noexcept { return log_.unsent() >= most_unsent || log_.is_full(); }

  std::byte* append(Record::Type type, std::size_t size) {
    unacknowledged_bytes_ = 0;
    arm_watchdog();
    if (capabilities_.round_trip_ns != 0 && !timed_) timed_ = {log_.next_number(), Clock::now()};
    return log_.append(type, size, received_);
  }

  void set_round_trip(std::uint64_t ns) noexcept { capabilities_.round_trip_ns = ns >= long_round_trip_ns ? ns : 0; }

  void send_control(Record::Type type, const SocketId& id) {
    put_bytes(append(type, sizeof id), bytes_of(id));
    frame_socket_->flush_soon();
  }

  void send_frames_on(std::size_t index) {
    if (frame_socket_ != nullptr) frame_socket_->set_log(nullptr);
    frame_socket_ = slots_[index].socket.get();
    log_.rewind();
    frame_socket_->set_log(&log_);
    if (sink_ != nullptr) frame_socket_->flush_soon();
  }

  void on_numbered(const Record& record, Bytes body) override {
    on_acknowledged(record.acknowledged);
    if (is_before(record.number, received_) || state_ != State::open) return;  // A repeat is dropped.
    if (record.number != received_++) return fail(error_for("skipped a record"));
    unacknowledged_bytes_ += sizeof record + body.size();
    if (record.type == Record::Type::frame) return static_cast<void>(sink_->on_frame(body));
    if (record.type == Record::Type::goodbye) return fail(make_error(Errc::closed, "it closed the connection"));
    SocketId id{};
    if (!take_front(body, id) || id.index > PathRole::max_index) return fail(error_for("named no valid socket"));
    if (log_.is_overfull()) return fail(error_for("keeps closing sockets, and acknowledges nothing"));
    (record.type == Record::Type::socket_closed ? closed_by_peer_ : fenced_by_peer_).push_back(id);
    on_socket_change();
  }

  void on_acknowledged(std::uint32_t count) override {
    if (!log_.has_made(count)) return fail(error_for("acknowledged records that were never sent"));
    log_.acknowledge(count);
    if (!timed_ || !is_before(timed_->number, count)) return;
    const auto trip_ns = static_cast<std::uint64_t>((Clock::now() - timed_->made_at) / 1ns);
    set_round_trip(std::min(trip_ns, capabilities_.round_trip_ns));
    timed_.reset();
  }

  std::uint32_t acknowledge() override {
    unacknowledged_bytes_ = 0;
    return received_;
  }

  void note_sent() noexcept {
    sent_in_turn_ = environment_.loop.turns();
    sent_at_ = Clock::now();
  }

  void report_sent() {
    // A frame has left only when the kernel has it, since the program may then stop driving the worker.
    const std::uint64_t held = frame_socket_ != nullptr ? frame_socket_->held() : 0;
    if (!owes_report_ || log_.sent() <= reported_ + held) return;
    reported_ = log_.sent() - held;
    owes_report_ = reported_ != log_.written();
    sink_->on_sent(reported_);
  }

  void on_progress() override {
    if (state_ != State::open) return;
    if (unacknowledged_bytes_ >= most_unacknowledged) frame_socket_->pong();
    // A program that has waited for a burst to leave is likely to go on with the next.
    if (gathered_ != 0 && log_.unsent() == 0 && std::exchange(gathered_, 0) > 1) note_sent();
    report_sent();
    // Frames return to their own socket as soon as that can happen between two records.
    if (frame_socket_ != slots_[0].socket.get() && is_proven(0) && log_.unsent() == 0) send_frames_on(0);
    if (wants_room_ && !is_busy()) {
      wants_room_ = false;
      sink_->on_room();
    }
  }

  void on_chunk(Chunk& chunk, ChunkStatus status) override { sink_->on_chunk(chunk, status); }
  void on_landed(std::uint32_t tally, std::uint64_t bytes) override {
    if (state_ == State::open) sink_->on_landed(tally, bytes);
  }

  // Sockets that come and go.

  void install(JoinedSocket joined) {
    const std::uint32_t index = joined.join.socket.index;
    const PathRole& role = joined.join.role;
    std::string rail = interface_of(Address::local_of(joined.link.socket.get()));
    tune_socket(joined.link.socket.get(), keepalive_of(environment_.config));
    if (!is_encrypted_) joined.link.session.reset();
    auto socket =
        std::make_unique<PathSocket>(environment_, std::move(joined.link), static_cast<PathSocket::Owner&>(*this));
    while (slots_.size() <= index) {
      capabilities_.paths.push_back({.name = concat("socket ", slots_.size()), .rail = {}});
      slots_.emplace_back();
    }
    slots_[index] = {std::move(socket), joined.join.socket.epoch, {}};
    Path& path = capabilities_.paths[index];
    path.rail = std::move(rail);
    path.rank = role.rank;
    path.rail_index = role.rail;
    path.put_ranks = role.paths;
    path.min_chunk = std::clamp<std::uint64_t>(role.min_chunk, 4 * kib, max_chunk);
    capabilities_.max_chunk = std::clamp(2 * path.min_chunk, capabilities_.max_chunk, max_chunk);
    capabilities_.path_window = std::max(capabilities_.path_window, 2 * capabilities_.max_chunk);
  }

  void on_joined_socket(JoinedSocket joined) {
    joined_.push_back(std::move(joined));
    on_socket_change();
  }

  void describe_paths() {
    for_each_socket([](Slot& slot) { slot.has_been_proven |= slot.socket->is_proven(); });
    bool has_path = false;
    for (std::size_t index = 1; index < slots_.size(); ++index) {
      capabilities_.paths[index].is_up = is_proven(index);
      has_path |= capabilities_.paths[index].is_up;
    }
    capabilities_.paths[0].is_up = !has_path && slots_[0].socket;
    capabilities_.routes = routes_over(capabilities_.paths);
    if (!dialer_) return;
    const RailPlan& plan = dialer_->plan();
    capabilities_.remarks = plan.remarks;
    for (const Rail& rail : std::span{plan.rails}.first(plan.used)) {
      capabilities_.remarks.push_back(
          concat("rail ", rail.interface, " to ", rail.address.text(), ": ", rail.hints.reason));
    }
  }

  void on_socket_change() override { environment_.loop.defer(update_sockets_); }

  /// All changes to the set of sockets happen here, outside every socket's own code.
  void update_sockets() {
    // A peer that closes on purpose ends all its sockets at once: reading first finds its goodbye.
    for_each_socket([](Slot& slot) { slot.socket->step(); });
    if (state_ != State::open) return;
    std::vector<JoinedSocket> newly_joined = std::exchange(joined_, {});
    const std::vector<SocketId> closed_by_peer = std::exchange(closed_by_peer_, {});
    for (const SocketId& id : closed_by_peer) {
      fail_socket(id, "the peer gave it up");
      first_good_epoch_[id.index] = std::max(first_good_epoch_[id.index], id.epoch + 1);
    }
    for (const JoinedSocket& joined : newly_joined) fail_socket(joined.join.socket, "the peer dialled it again");

    List<Chunk> lost;
    std::vector<SocketId> closed;
    std::vector<std::uint32_t> lost_paths;
    Error last_failure;
    bool is_silence = true;
    for (std::uint32_t index = 0; index < slots_.size(); ++index) {
      if (!slots_[index].socket || !slots_[index].socket->failure()) continue;
      last_failure = slots_[index].socket->failure();
      is_silence &= slots_[index].socket->has_gone_silent();
      if (code_of(last_failure) == Errc::protocol_error) break;
      closed.push_back({index, slots_[index].epoch});
      if (slots_[index].has_been_proven) lost_paths.push_back(index);
      if (has_stalled(slots_[index])) on_stall(index);
      remove(index, lost);
    }
    for (JoinedSocket& joined : newly_joined) install_joined(std::move(joined), closed);
    if (frame_socket_ == nullptr) choose_frame_socket();
    describe_paths();
    if (frame_socket_ == nullptr || last_failure.code() == Errc::protocol_error) {
      dropped_.splice(dropped_.end(), lost);
      return fail(last_failure, is_silence);
    }

    sink_->on_change();
    for (const SocketId& id : closed_by_peer) send_control(Record::Type::socket_fenced, id);
    for (const SocketId& id : closed) {
      send_control(Record::Type::socket_closed, id);
      if (dialer_ && !is_up(id.index)) dialer_->redial(id.index);
    }
    for (const std::uint32_t index : lost_paths)
      sink_->on_path_lost(concat("socket ", index, ": ", last_failure.message()));
    for (const SocketId& id : std::exchange(fenced_by_peer_, {})) release_fenced(id, lost);
    while (Chunk* chunk = pop_front(lost)) sink_->on_chunk(*chunk, ChunkStatus::path_lost);
  }

  /// For a socket that has failed, whichever side gave it up.
  [[nodiscard]] bool has_stalled(const Slot& slot) const noexcept {
    if (slot.has_been_proven) return slot.watchdog.silent_samples() > 1;
    return Clock::now() - slot.joined_at > environment_.config.path_timeout / 2;
  }

  /// One stall is enough: the rail's other paths are down until they have proved themselves again.
  void on_stall(std::size_t stalled) {
    const Path& path = capabilities_.paths[stalled];
    if (const Slot& slot = slots_[stalled]; !slot.has_been_proven) {
      sink_->on_fallback(
          slot.watchdog.is_undelivered()
              ? concat("the rail ", path.rail,
                       " passes small packets and drops large ones, so it stays unused until that ends. "
                       "Check that its switches and both hosts have the same MTU")
              : concat("a new socket on the rail ", path.rail,
                       " failed before the peer had answered its probe: ", slot.socket->failure().message()));
    }
    for (std::size_t index = 1; index < slots_.size(); ++index) {
      if (is_proven(index) && capabilities_.paths[index].rail_index == path.rail_index) slots_[index].socket->probe();
    }
    arm_watchdog();
  }

  void fail_socket(const SocketId& id, const char* reason) {
    if (!is_up(id.index) || slots_[id.index].epoch > id.epoch) return;
    slots_[id.index].socket->fail({Errc::peer_lost, reason});
  }

  void install_joined(JoinedSocket joined, std::vector<SocketId>& closed) {
    const SocketId id = joined.join.socket;
    if (is_up(id.index)) return;  // A later dial got here first.
    // A socket that the peer has given up may still hold writes, which it has since sent again.
    if (id.epoch >= first_good_epoch_[id.index] && attempt([&] { install(std::move(joined)); })) {
      slots_[id.index].socket->activate();
      slots_[id.index].socket->probe();
      arm_watchdog();
    } else {
      closed.push_back(id);
    }
  }

  void remove(std::uint32_t index, List<Chunk>& lost) {
    const std::unique_ptr<PathSocket> socket = std::move(slots_[index].socket);
    if (frame_socket_ == socket.get()) frame_socket_ = nullptr;
    List<Chunk> chunks;
    socket->release_chunks(chunks);
    UnfencedWrites writes{{index, slots_[index].epoch}, {}};
    while (Chunk* chunk = pop_front(chunks))
      (chunk->direction == Direction::write ? writes.chunks : lost).push_back(*chunk);
    if (!writes.chunks.empty()) unfenced_.push_back(std::move(writes));
  }

  void release_fenced(const SocketId& id, List<Chunk>& lost) {
    for (UnfencedWrites& writes : unfenced_) {
      if (writes.socket.index == id.index && writes.socket.epoch <= id.epoch) lost.splice(lost.end(), writes.chunks);
    }
    std::erase_if(unfenced_, [](const UnfencedWrites& writes) { return writes.chunks.empty(); });
  }

  /// Moves the frames to the proven socket that has been silent for the shortest time.
  void choose_frame_socket() {
    const auto silence = [](const Slot& slot) {
      return slot.socket ? std::pair{!slot.socket->is_proven(), slot.watchdog.silent_samples()} : std::pair{true, ~0U};
    };
    const auto best = std::ranges::min_element(slots_, {}, silence);
    if (best->socket) send_frames_on(static_cast<std::size_t>(best - slots_.begin()));
  }

  void arm_watchdog() {
    if (!watchdog_timer_.is_set())
      environment_.loop.set(watchdog_timer_, environment_.config.path_timeout / SocketWatchdog::samples_per_timeout);
  }

  void check_sockets() {
    bool was_any_heard = false;
    bool is_any_owed = false;
    bool is_any_silent = false;
    for_each_socket([&](Slot& slot) {
      const PathSocket& socket = *slot.socket;
      const bool is_owed =
          socket.has_chunks() || !socket.is_proven() || (&socket == frame_socket_ && !log_.is_acknowledged());
      was_any_heard |= slot.watchdog.sample(socket, is_owed);
      is_any_owed |= is_owed || slot.watchdog.is_pinged();
      is_any_silent |= slot.watchdog.is_silent();
    });
    for_each_socket([&](Slot& slot) {
      slot.watchdog.fail_if_dead(*slot.socket, was_any_heard, environment_.config);
      if (is_any_silent) slot.watchdog.ping(*slot.socket);
    });
    if (is_any_owed) arm_watchdog();
  }

  // What `KeepAlive` needs to detect a silent network.

  std::chrono::nanoseconds silence(std::chrono::nanoseconds enough) override {
    auto shortest = std::chrono::nanoseconds::max();
    for_each_socket([&](Slot& slot) {
      if (shortest >= enough) shortest = std::min<std::chrono::nanoseconds>(shortest, slot.socket->health().silence);
    });
    return shortest;
  }

  bool ping_idle_sockets() override {
    bool has_pinged = false;
    for_each_socket([&](Slot& slot) {
      if (slot.socket->has_unsent() || slot.socket->health().unacknowledged_bytes != 0) return;
      slot.socket->add({.type = Record::Type::ping});
      slot.socket->flush();
      has_pinged = true;
    });
    sink_->on_doubt();
    return has_pinged;
  }

  bool is_unanswered() override {
    return std::ranges::any_of(
        slots_, [](const Slot& slot) { return slot.socket && slot.socket->health().unanswered.count() != 0; });
  }

  void on_silent() override {
    const Error cause{Errc::peer_lost, "the network to it has gone silent (WEFT_KEEPALIVE)"};
    for_each_socket([&](Slot& slot) { slot.socket->fail_for_silence(cause); });
    keep_alive_.start();  // A socket that has just been dialled may still save the lane.
  }

  // Closing.

  void fail(const Error& cause, bool is_silence = false) {
    if (state_ != State::open) return;
    report_sent();  // The peer may be leaving because it has had those very frames.
    state_ = State::peer_lost;
    environment_.loop.defer(start_closing_);
    is_silence ? sink_->on_unreachable(cause) : sink_->on_lost(cause);
  }

  void start_closing() {
    WEFT_ASSERT(state_ == State::closing || state_ == State::peer_lost);
    watchdog_timer_.cancel();
    keep_alive_.stop();
    dialer_.reset();
    if (join_registry_) join_registry_->erase(token_);
    for (UnfencedWrites& writes : unfenced_) dropped_.splice(dropped_.end(), writes.chunks);
    for_each_socket([&](Slot& slot) { slot.socket->release_chunks(dropped_); });
    while (Chunk* chunk = pop_front(dropped_)) sink_->on_chunk(*chunk, ChunkStatus::dropped);
    linger_until_ = time_after(longest_linger);
    linger();
  }

  /// Waits for the last frames to be acknowledged. Closing a socket that still has input resets it, which would lose
  /// them.
  void linger() {
    if (state_ == State::closing && frame_socket_ != nullptr && Clock::now() < linger_until_) {
      frame_socket_->flush();
      frame_socket_->step();
      const bool is_on_its_way = frame_socket_->has_unsent() || frame_socket_->health().unacknowledged_bytes != 0;
      if (is_on_its_way && !frame_socket_->failure()) return environment_.loop.set(linger_timer_, 500us);
    }
    WEFT_ASSERT(state_ != State::closed);
    state_ = State::closed;
    frame_socket_ = nullptr;
    slots_.clear();
    sink_->on_closed();
  }

  State state_ = State::open;
  LaneSink* sink_ = nullptr;
  Environment environment_;
  ContextId token_;
  std::shared_ptr<JoinRegistry> join_registry_;
  bool is_encrypted_;
  std::unique_ptr<Dialer> dialer_;

  RetransmitLog log_;
  PathSocket* frame_socket_ = nullptr;
  std::uint32_t received_ = 0;
  std::uint64_t unacknowledged_bytes_ = 0;
  std::uint64_t reported_ = 0;
  bool owes_report_ = false;  // `commit` has returned a mark that `on_sent` has not reached.
  bool wants_room_ = false;   // `reserve` has failed, so `on_room` is due.
  std::size_t gathered_ = 0;  // Frames from outside a turn that are held back to share a system call.
  std::uint64_t sent_in_turn_ = 0;
  Clock::time_point sent_at_;
  std::optional<TimedRecord> timed_;

  std::vector<Slot> slots_;
  std::vector<UnfencedWrites> unfenced_;
  // These three wait for `update_sockets`.
  std::vector<JoinedSocket> joined_;
  std::vector<SocketId> closed_by_peer_;
  std::vector<SocketId> fenced_by_peer_;
  std::map<std::uint32_t, std::uint32_t> first_good_epoch_;  // By socket index. The peer has closed all earlier ones.

  List<Chunk> dropped_;
  Clock::time_point linger_until_;

  Deferred update_sockets_{Callback::to<&TcpLane::update_sockets>(this)};
  Deferred start_closing_{Callback::to<&TcpLane::start_closing>(this)};
  Timer watchdog_timer_{Callback::to<&TcpLane::check_sockets>(this)};
  KeepAlive keep_alive_{environment_.loop, environment_.config, *this};
  Timer linger_timer_{Callback::to<&TcpLane::linger>(this)};
};

}  // namespace

std::unique_ptr<Lane> make_lane(const Environment& environment, LaneSetup setup) {
  return std::make_unique<TcpLane>(environment, std::move(setup));
}

}  // namespace weft::detail::tcp
