// The lane over RDMA. It runs under a failover lane, which gives it a control channel for setting its queue pairs up,
// and which keeps the connection going while it has no rail.
#include "transports/verbs/verbs_lane.hpp"

#include <bit>

#include "engine/support/assert.hpp"
#include "engine/support/text.hpp"
#include "transports/failover/failover_lane.hpp"
#include "transports/verbs/card_atomics.hpp"
#include "transports/verbs/rkey_publisher.hpp"

namespace weft::detail::verbs {
namespace {

class VerbsLane final : public failover::PrimaryLane, QpClient {
 public:
  VerbsLane(const Environment& environment, LaneSetup& setup, ControlChannel& control)
      : environment_(environment),
        control_(control),
        peer_has_gpus_(setup.peer_has_gpus),
        peer_has_card_atomics_(setup.peer_has_card_atomics),
        manager_(environment, setup, control, *this) {
    capabilities_ = describe();
    capabilities_.chooses_rails = manager_.has_choice();
  }

  void start(LaneSink& its_sink) override {
    sink = &its_sink;
    manager_.start();
  }

  [[nodiscard]] RailSet rails_for(const Chunk& whole) override {
    // Until the peer has said where its memory lies, chunks wait on any rail.
    const RemoteMemory* target = rkeys_.find(whole.key);
    return target != nullptr ? rails_to(*target, whole) : manager_.any_rails();
  }

  void post(Chunk& chunk) override {
    chunk.lane_state = posted;
    dispatch(chunk, rkeys_.find(chunk.key));
  }
  [[nodiscard]] bool moves_chunks_alone() const noexcept override {
    return waiting_.empty() && manager_.is_steady() && std::ranges::any_of(capabilities_.paths, &Path::is_up);
  }
  void cork(bool is_corked) override { is_corked_ = is_corked; }

  bool abandon(Chunk& chunk) override {
    chunk.is_abandoned = true;
    if (chunk.lane_state == on_qp) return BulkQp::abandon(chunk);
    if (chunk.lane_state != returning) {
      chunk.unlink();
      complete_later(chunk, ChunkStatus::dropped);
    }
    return true;
  }

  void announce(const Handle& window) override {
    // A peer that is not told asks, so leaving this out is always safe.
    if (manager_.has_rail() && !publisher_.is_ignored()) publisher_.publish(window);
  }

  bool post_atomic(LaneAtomic& atomic) override {
    if (peer_has_card_atomics_) atomics_.add(atomic);
    return peer_has_card_atomics_;
  }

  [[nodiscard]] RdmaMetrics rdma_metrics() const noexcept override { return metrics; }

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

  void hold_back(bool is_on) override {
    if (std::exchange(is_holding_back, is_on) == is_on || is_on) return;
    for (const ConnectionManager::Rail& rail : manager_.rails()) {
      if (rail.slots[0].qp) static_cast<PacketQp&>(*rail.slots[0].qp).return_credits_if_due();
    }
  }
  void probe_rails() override { manager_.probe_rails(); }
  void drain() override { resources_of(environment_).drain(); }

 private:
  enum class State : std::uint8_t { open, closing, closed };
  /// A chunk's `lane_state`.
  enum ChunkState : std::uint8_t {
    posted,
    unplaced,  ///< It waits for the first word of its key, and its rail may not suit that memory.
    waiting,   ///< For its path's queue pair, or its rkey on that.
    on_qp,
    returning,  ///< It is about to complete without one.
  };
  /// A rail, and a queue pair's index on it.
  struct PathSlot {
    unsigned rail;
    unsigned index;
    friend bool operator==(const PathSlot&, const PathSlot&) = default;
  };
  struct Returning {
    Chunk* chunk;
    ChunkStatus status;
  };

  [[nodiscard]] EventLoop& loop() const noexcept { return environment_.loop; }

  /// Returns false if the message is malformed.
  bool handle_control(ControlType type, Bytes body) {
    Handle handle;
    std::uint64_t count = 0;
    RailUsed used;
    switch (type) {
      case ControlType::rail_used:
        if (!take_front(body, used)) return false;
        publisher_.on(used);
        return true;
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
        return on_flush_gpu(body);
      case ControlType::marks_taken:
      case ControlType::marks_done:
        return on_mark_count(type, body);
      default:
        return manager_.on(type, body);
    }
  }

  bool on_rkey_reply(Bytes body) {
    const Ref<const RemoteMemory> reply = rkeys_.on_reply(body);
    if (!reply) return false;
    List<Chunk> all;
    all.swap(waiting_);
    while (Chunk* chunk = pop_front(all))
      chunk->key == reply->handle ? dispatch(*chunk, reply.get()) : waiting_.push_back(*chunk);
    if (reply->refusal != Refusal::none) atomics_.on_refused(reply->handle);
    atomics_.pump_soon();
    return true;
  }

  bool on_flush_gpu(Bytes body) {
    std::uint8_t device = 0;
    if (!take_front(body, device)) return false;
    // A failure ends the connection, because no signal may follow data that kernels might not see.
    if (const Error failure = publisher_.flush_gpu(device)) fail(failure);
    return true;
  }

  // Marks.

  void tell_peer(ControlType type, const MarkCount& marks, bool is_urgent) override {
    put_bytes(control_.append(type, sizeof marks), bytes_of(marks));
    if (is_urgent) control_.flush_soon();
  }

  bool on_mark_count(ControlType type, Bytes body) {
    MarkCount marks;
    if (!take_front(body, marks) || marks.qp.index == 0) return false;
    const std::span<const ConnectionManager::Rail> rails = manager_.rails();
    if (marks.qp.rail >= rails.size() || marks.qp.index >= rails[marks.qp.rail].slots.size()) return true;
    QueuePair* qp = rails[marks.qp.rail].slots[marks.qp.index].qp.get();
    if (qp != nullptr && qp->id() == marks.qp) static_cast<BulkQp*>(qp)->on(type, marks.count);
    return true;
  }

  // Chunks and their paths.

  RailSet rails_near(const RemoteMemory& target, const Chunk& chunk) {
    if (chunk.location.is_gpu())
      return manager_.rails_between(resources_of(environment_).site_of_gpu(chunk.location.device), target.site);
    const Segment& first = *chunk.range.first;
    const RegionState* region = chunk.region_holding(first.local, first.size);
    return manager_.rails_between(site_of_bytes(region, first.local, first.size, manager_.home()), target.site);
  }

  RailSet rails_to(const RemoteMemory& target, const Chunk& chunk) {
    if (const RailSet near = rails_near(target, chunk)) return near;
    const std::optional<std::uint32_t> path = stand_in(target, chunk);
    return path ? rail_bit(slots_[*path].rail) : 0;
  }

  /// Connecting a path, and opening a key on it, needs the peer's worker. Only a key's first use may wait for that, so
  /// later ones take a path that has it meanwhile. A GPU stays with its own cards, as others may not reach it.
  std::optional<std::uint32_t> stand_in(const RemoteMemory& target, const Chunk& chunk) {
    const RailSet near = rails_near(target, chunk);
    for (const RailSet rails : {near, chunk.location.is_gpu() ? 0 : ~near}) {
      for (std::uint32_t path = 0; path < slots_.size(); ++path) {
        const auto [rail, index] = slots_[path];
        const auto* qp = (rails & rail_bit(rail)) != 0 ? manager_.qp<BulkQp>(rail, index) : nullptr;
        if (qp != nullptr && target.range(qp->id(), 0) != nullptr) return path;
      }
    }
    return std::nullopt;
  }

  /// The queue pair of the chunk's path, if the key is open on it. If not, it takes the next step towards that.
  BulkQp* prepare_path(const Chunk& chunk, const RemoteMemory& target) {
    const auto [rail, index] = slots_[chunk.path];
    auto* qp = manager_.qp<BulkQp>(rail, index);
    if (qp != nullptr && target.covers(qp->id())) return qp;
    if (rails_told_.add(target.site, rail)) control_.send(RailUsed{target.site, rail});
    qp == nullptr ? manager_.want_path(rail, index) : rkeys_.request(chunk.key);
    return nullptr;
  }

  /// Moves the chunk off a path that can have no queue pair. False if its rail has no other.
  bool avoid_refused_paths(Chunk& chunk) {
    const PathSlot own = slots_[chunk.path];
    const std::vector<ConnectionManager::Slot>& places = manager_.rails()[own.rail].slots;
    if (!places[own.index].is_refused()) return true;
    const auto other = std::ranges::find_if(
        slots_, [&](const PathSlot& path) { return path.rail == own.rail && !places[path.index].is_refused(); });
    if (other == slots_.end()) chunk.failure = places[own.index].refusal;
    if (other != slots_.end()) chunk.path = static_cast<std::uint32_t>(other - slots_.begin());
    return other != slots_.end();
  }

  void keep_waiting(Chunk& chunk, ChunkState state) {
    chunk.lane_state = state;
    waiting_.push_back(chunk);
  }

  void dispatch(Chunk& chunk, const RemoteMemory* target) {
    const unsigned rail = slots_[chunk.path].rail;
    if (!manager_.rails()[rail].is_up()) return complete_later(chunk, ChunkStatus::path_lost);
    if (target == nullptr) {
      keep_waiting(chunk, unplaced);
      return rkeys_.request(chunk.key);
    }
    // One bad request would cost a queue pair.
    chunk.refusal = Refusal::none;
    chunk.range.for_each([&](const Segment& segment) {
      if (chunk.refusal == Refusal::none)
        chunk.refusal = target->check(access_for(chunk.direction), segment.offset, segment.size);
    });
    if (chunk.refusal != Refusal::none) return complete_later(chunk, ChunkStatus::refused);
    if (chunk.lane_state == unplaced && (rails_to(*target, chunk) & rail_bit(rail)) == 0)
      return complete_later(chunk, ChunkStatus::path_lost);
    if (!avoid_refused_paths(chunk)) return complete_later(chunk, ChunkStatus::unusable);
    BulkQp* qp = prepare_path(chunk, *target);
    if (qp == nullptr) {
      const std::optional<std::uint32_t> other = chunk.lane_state == posted ? stand_in(*target, chunk) : std::nullopt;
      if (!other) return keep_waiting(chunk, waiting);
      chunk.path = *other;
      qp = prepare_path(chunk, *target);
    }
    if (target->range(qp->id(), 0) == nullptr) {
      chunk.failure = target->why_unreachable;
      return complete_later(chunk, ChunkStatus::unusable);
    }
    chunk.lane_state = on_qp;
    qp->submit(chunk, *target);
    // An idle card starts at once. A busy one loses nothing if this waits to share a doorbell.
    !loop().in_turn() && !is_corked_ && qp->is_idle() ? qp->flush() : qp->flush_soon();
  }

  void complete_later(Chunk& chunk, ChunkStatus status) {
    chunk.lane_state = returning;
    returning_.push_back({&chunk, status});
    loop().defer(return_);
  }

  void return_chunks() {
    for (const auto& [chunk, status] : std::exchange(returning_, {})) {
      if (const Error cause = std::exchange(chunk->failure, {}))
        sink->on_fallback("RDMA cannot reach the peer's memory, so its worker copies: " + cause.message());
      sink->on_chunk(*chunk, status);
    }
  }

  /// Each rail that has been up has all its paths, whether or not their queue pairs exist yet. Each keeps its number.
  void describe_paths() {
    std::vector<Path>& paths = capabilities_.paths;
    const std::span<const ConnectionManager::Rail> rails = manager_.rails();
    for (unsigned rail = 0; rail < rails.size(); ++rail) {
      for (unsigned index = 1; rails[rail].was_up() && index < rails[rail].slots.size(); ++index) {
        const auto number = static_cast<std::size_t>(std::ranges::find(slots_, PathSlot{rail, index}) - slots_.begin());
        if (number == slots_.size()) slots_.push_back({rail, index});
        paths.resize(slots_.size());
        paths[number] = {.name = concat("queue pair ", number + 1),
                         .rail = rails[rail].port->name(),
                         .rank = index - 1,
                         .min_chunk = std::clamp<std::uint64_t>(rails[rail].hints.min_chunk, 4 * kib, 4 * mib),
                         .is_up = rails[rail].is_up(),
                         .rail_index = rail,
                         .put_ranks = rails[rail].hints.paths};
      }
    }
  }

  // What the queue pairs report.

  void on_violation(ProtocolViolation violation) override { fail(error_for(violation)); }

  void on_chunk_done(Chunk& chunk, const RemoteMemory& target, ChunkStatus status) override {
    if (status == ChunkStatus::done && chunk.direction == Direction::write && target.needs_gpu_flush != 0)
      control_.send(ControlType::flush_gpu, bytes_of(static_cast<std::uint8_t>(target.gpu - 1)));
    sink->on_chunk(chunk, status);
  }

  void on_atomic(LaneAtomic& atomic, std::optional<LaneAtomic::Outcome> outcome, std::uint64_t before) override {
    atomics_.on_outcome(atomic, outcome, before);
  }
  void on_rkey_refused(const RemoteMemory& target) override { rkeys_.invalidate(target); }

  void on_qps_changed() override {
    describe_paths();
    // No transfer takes more rails than this, so the routes count no more.
    RailSet counted = 0;
    std::vector<Path> paths;
    for (const Path& path : capabilities_.paths) {
      if (path.is_up && std::popcount(counted) < manager_.widest_choice()) counted |= rail_bit(path.rail_index);
      if ((counted & rail_bit(path.rail_index)) != 0) paths.push_back(path);
    }
    capabilities_.routes = routes_over(paths, environment_.gpu_support != nullptr, peer_has_gpus_);
    capabilities_.remarks = manager_.remarks();
    List<Chunk> all;
    if (state_ == State::open) all.swap(waiting_);
    while (Chunk* chunk = pop_front(all)) dispatch(*chunk, rkeys_.find(chunk->key));
    if (state_ != State::closed) sink->on_change();
    atomics_.pump_soon();
  }

  // Closing.

  void fail(const Error& cause) {
    if (state_ != State::open) return;
    close();
    sink->on_lost(cause);
  }

  void drop_waiting_chunks() {
    while (Chunk* chunk = pop_front(waiting_)) complete_later(*chunk, ChunkStatus::dropped);
    return_chunks();
  }

  void start_closing() {
    atomics_.close();
    drop_waiting_chunks();
    manager_.close();
  }

  /// The atomics that the last queue pair has just returned are declined in a deferred call, which has to run first.
  void on_qps_closed() override { loop().defer(finish_closing_); }

  void finish_closing() {
    WEFT_ASSERT(state_ == State::closing);
    state_ = State::closed;
    drop_waiting_chunks();
    sink->on_closed();
  }

  Environment environment_;
  ControlChannel& control_;
  const bool peer_has_gpus_;
  const bool peer_has_card_atomics_;
  State state_ = State::open;

  ConnectionManager manager_;
  RkeyCache rkeys_{control_};
  RkeyPublisher publisher_{environment_, control_, manager_, metrics};
  CardAtomics atomics_{loop(), rkeys_, manager_};

  std::vector<PathSlot> slots_;
  RailsBySite rails_told_;
  List<Chunk> waiting_;
  PoolVector<Returning> returning_;
  bool is_corked_ = false;

  Deferred return_{Callback::to<&VerbsLane::return_chunks>(this)};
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
       .is_connecting_side = setup.is_connecting_side,
       .fallback_ban = setup.fallback_ban});
}

}  // namespace weft::detail::verbs
