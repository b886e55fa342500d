// The shm lane's poller: it reads the frames, runs this end's chunks, and collects those that the peer has copied.
#include "transports/shm/shm_lane.hpp"

#include <sys/socket.h>

#include "engine/support/assert.hpp"
#include "engine/support/copy.hpp"
#include "engine/support/text.hpp"
#include "transports/shm/frame_rings.hpp"
#include "transports/shm/peer_copy_requests.hpp"
#include "transports/shm/ring_trimmer.hpp"

namespace weft::detail::shm {
namespace {

using namespace std::chrono_literals;

/// A copy this large is worth sharing between the cores, and is not made inside its call.
constexpr std::uint64_t least_queued_copy = 256 * kib;
/// How long this core waits for the peer's to claim a chunk before it takes the chunk back.
constexpr std::uint64_t longest_wait_for_help_ns = 40'000;
constexpr std::uint64_t bytes_per_poll = 128 * kib, bytes_per_hurried_poll = 32 * kib;
/// A caller whose operations all finish at once never drives the loop. So that it still learns of a dead peer, the
/// lane checks after this many bytes, counting each operation as at least `bytes_per_operation`.
constexpr std::int64_t bytes_between_liveness_checks = 64 * mib;
constexpr std::int64_t bytes_per_operation = 4 * kib;

// `FrameChannel` is the first base, so that its calls need no thunk.
class ShmLane final : public FrameChannel, public Lane, public DirectAccess, Poller {
 public:
  ShmLane(const Environment& environment, std::shared_ptr<RingLink> link, PullRights pull)
      : Poller(environment.loop),
        link_(std::move(link)),
        memory_(*link_, cached_mapping_),
        control_(environment, *link_, memory_, Callback::to<&ShmLane::on_socket>(this)),
        frames_(*link_, control_),
        remote_copies_(link_->mine(), frames_.writer(), control_),
        copier_(environment.domain.keys, *link_, memory_, control_),
        keys_(environment.domain.keys),
        config_(environment.config),
        pull_(pull) {
    capabilities_ = describe(config_, pull_, link_->trusts_peer());
    if (link_->process() >= 0) {
      // A child that the peer forked would keep the socket open after the peer's death.
      process_watch_.emplace(loop(), link_->process(), Callback::to<&ShmLane::on_process_event>(this));
    }
    keys_.add(link_);
  }

  ~ShmLane() override {
    shut_out_peer();
    keys_.retire(*link_);
  }

  void start(LaneSink& sink) override {
    WEFT_ASSERT(state_ == State::created);
    state_ = State::open;
    sink_ = &sink;
    control_.start();
    if (process_watch_) process_watch_->await_readable();
    activate();
  }

  [[gnu::flatten]] std::byte* reserve(std::size_t size) override {
    std::byte* frame = frames_.reserve(size);
    if (frame == nullptr) [[unlikely]] {
      wants_room_ = true;
      schedule_background_work();
    }
    return frame;
  }

  [[gnu::flatten]] std::uint64_t commit(Urgency /*urgency*/) override {
    frames_.commit();
    activate();  // The lane has to be polled, since an answer is likely.
    return 0;
  }

  [[gnu::flatten]] bool try_send_short(ShortHead head, const std::byte* first, const std::byte* second,
                                       ShortSizes sizes) noexcept override {
    static_assert(sizeof head + max_short_bytes == Slot::inline_size && max_short_bytes <= largest_small_copy);
    const auto fill = [&](std::byte* at) {
      at = put_bytes(put_bytes(at, bytes_of(head[0])), bytes_of(head[1]));
      if (sizes.first != 0) copy_small(at, first, sizes.first);
      copy_small(at + sizes.first, second, sizes.second);
    };
    if (!frames_.send_slot(sizeof head + sizes.first + sizes.second, fill)) return false;
    frames_.wake_reader();
    return true;
  }

  [[gnu::flatten]] ShortReceived try_receive_short(ShortHead wanted, std::uint64_t mask,
                                                   std::span<std::byte> body) noexcept override {
    ShortReceived received;
    received.is_taken = frames_.take_from_slot([&](Bytes frame) {
      ShortHead head{};
      if (!take_shared(frame, head[0]) || !take_shared(frame, head[1]) || head[0] != wanted[0] ||
          ((head[1] ^ wanted[1]) & mask) != 0 || frame.size() > body.size())
        return false;
      copy_small(body.data(), frame.data(), frame.size());
      received.second_word = head[1];
      received.size = static_cast<std::uint32_t>(frame.size());
      return true;
    });
    return received;
  }

  [[gnu::flatten]] Bytes peek_frame() override { return frames_.peek(); }
  [[gnu::flatten]] void skip_frame() override { frames_.skip(); }
  bool has_delivered_all() noexcept override { return frames_.is_empty(); }

  [[nodiscard]] bool is_peer_hurried() const noexcept override {
    return link_->theirs().is_hurried.load(std::memory_order_relaxed) != 0;
  }

  void post(Chunk& chunk) override {
    WEFT_ASSERT(!chunk.is_linked() && chunk.path <= peer_core);
    if (chunk.path == this_core) {
      own_.push_back(chunk);
    } else if (!unposted_.empty() || !remote_copies_.try_post(chunk)) {
      unposted_.push_back(chunk);
    }
    schedule_background_work();
  }

  bool abandon(Chunk& chunk) override {
    chunk.is_abandoned = true;
    schedule_background_work();
    if (chunk.is_linked() ||
        remote_copies_.take_back([&](const Chunk& other) { return &other == &chunk; }) != nullptr) {
      chunk.unlink();
      dropped_.push_back(chunk);
      return true;
    }
    remote_copies_.withdraw(chunk);
    return false;
  }

  [[gnu::flatten]] bool copy_now(Direction direction, const Handle& key, const Segment& segment) override {
    if (segment.size >= least_queued_copy) return false;
    const KeyView& view = memory_.find(key);
    std::byte* const remote = resolve(key, view, access_for(direction), segment.offset, segment.size);
    if (remote == nullptr) return false;
    const Permit permit = memory_.permit(key);
    if (direction == Direction::write && view.is_guarded != 0) {
      const PeerMemory::Announcement announcement{memory_, view};
      return can_restart() && permit.copy(remote, segment.local, segment.size, false);
    }
    if (!permit.holds()) return false;
    if (view.is_guarded == 0 && segment.size <= CachedMapping::largest_copy) cache_mapping(key, view);
    if (direction == Direction::write) {
      copy_payload(remote, segment.local, segment.size);
      finish_writing();
      return true;
    }
    copy_payload(segment.local, remote, segment.size);
    finish_reading();
    return permit.holds() || wipe_late_read(segment.local, segment.size);
  }

  bool atomic_now(const Handle& key, std::uint64_t offset, const AtomicRequest& request,
                  std::uint64_t& before) override {
    const KeyView& view = memory_.find(key);
    std::byte* const word = resolve(key, view, Access::write, offset, sizeof before);
    if (word == nullptr || reinterpret_cast<std::uintptr_t>(word) % sizeof before != 0) return false;
    const Permit permit = memory_.permit(key);
    hint_release(word);
    if (view.is_guarded != 0) {
      const PeerMemory::Announcement announcement{memory_, view};
      if (!can_restart() || !permit.apply(word, request, before)) return false;
    } else {
      if (!permit.holds()) return false;
      before = request.apply(word);
    }
    if (link_->their_keys().has_sleeping_watchers()) control_.ring_counter_bell();
    return true;
  }

  [[gnu::noinline]] bool is_peer_gone() override {
    if (state_ == State::draining) return true;
    if (link_->theirs().is_closed == 0 && !link_->has_ended()) return false;
    on_peer_ended();
    return true;
  }

  void close() override {
    if (is_closing()) return;
    state_ = State::closing;
    park();
    loop().defer(start_closing_);
  }

 private:
  using Next = FrameRings::Next;

  enum class State : std::uint8_t {
    created,
    open,
    draining,  // The peer has ended, and the frames that it left in the ring are being delivered.
    closing,   // Chunks are being handed back.
    closed,
  };
  [[nodiscard]] bool is_closing() const noexcept { return state_ >= State::closing; }

  /// Has `poll` look beyond the ring, at the rarer work in `do_background_work`.
  void schedule_background_work() {
    has_background_work_ = true;
    activate();
  }

  void cache_mapping(const Handle& key, const KeyView& view) {
    // The lane never sees the copies that go through the cache, so it counts them towards the liveness check here.
    constexpr std::int64_t copies = 256;
    bytes_until_liveness_check_ -=
        (copies - std::max<std::int64_t>(cached_mapping_.copies_left, 0)) * bytes_per_operation;
    memory_.cache(key, view, copies);
  }

  /// `KeyView::resolve`, which also asks for a file that is not mapped yet, and gives null once the peer is gone.
  std::byte* resolve(const Handle& key, const KeyView& view, Access access, std::uint64_t offset, std::uint64_t size) {
    std::byte* const remote = view.resolve(access, offset, size);
    if (remote == nullptr) [[unlikely]] {
      if (view.mapped == nullptr && view.file() != 0) control_.ask_for(view, key);
      return nullptr;
    }
    bytes_until_liveness_check_ -= static_cast<std::int64_t>(size) + bytes_per_operation;
    if (bytes_until_liveness_check_ < 0) [[unlikely]] {
      if (is_peer_gone()) return nullptr;
      bytes_until_liveness_check_ = bytes_between_liveness_checks;
    }
    return remote;
  }

  bool poll() override {
    if (is_closing()) [[unlikely]]
      return false;
    const Next next = frames_.poll();
    if (next == Next::in_ping_pong_slot) return read_ping_pong_slot();
    if (next == Next::in_ring) return read_ring();
    if (next == Next::paused) loop().note_pause();
    return has_background_work_ && do_background_work();
  }

  [[gnu::noinline]] bool read_ping_pong_slot() {
    // In a stream the slot comes back with each credit, and must not renew this peer's turn.
    if (!reading_.is_waiting()) sink_->on_frame(frames_.take_from_ping_pong_slot());
    if (reading_.has_rivals() && frames_.has_more_in_ring()) reading_.give_way();
    if (has_background_work_ && !is_closing()) do_background_work();
    return true;
  }

  [[gnu::noinline]] bool read_ring() {
    if (!reading_.is_waiting()) read_frames();
    if (has_background_work_ && !is_closing()) do_background_work();
    return true;
  }

  void read_frames() {
    frames_.read_ring(loop().is_spinning(), reading_, [this](const RingReader::Frame& frame) {
      if (!frame.is_for_the_lane && !frame.is_malformed) [[likely]]
        return sink_->on_frame(frame.bytes) && !is_closing();
      copy_for_peer(frame);
      return false;
    });
    if (is_amid_bulk_ && !frames_.has_more_in_ring()) loop().note_bulk(is_amid_bulk_ = false);
    // Relaxed, as in `is_peer_hurried`: it is only a hint.
    if (const bool is_hurried = loop().is_hurried(); std::exchange(has_told_of_hurry_, is_hurried) != is_hurried)
      link_->mine().is_hurried.store(static_cast<std::uint8_t>(is_hurried), std::memory_order_relaxed);
  }

  [[gnu::noinline]] void copy_for_peer(const RingReader::Frame& frame) {
    static_assert(max_frame == 72 * kib);
    if (frame.is_malformed) return lose(error_for("sent a frame above the limit of 72 KiB"));
    if (state_ == State::draining) return;  // The peer's process id may be another's by now.
    prefetch_to_write(frame.bytes);
    const Copier::Outcome outcome = copier_.copy_for_peer(frame.bytes, pull_.here);
    claim_lines(frame.bytes);
    if (copier_.has_served_bulk()) loop().note_bulk(is_amid_bulk_ = frames_.has_more_in_ring());
    reading_.check();
    if (outcome.violation != nullptr) return lose(error_for(outcome.violation));
    if (outcome.pull_error != 0) stop_pulling(pull_.here, concat("here: ", system_message(outcome.pull_error)));
    has_events_ = has_background_work_ = true;  // The copier may have read the socket.
  }

  [[gnu::noinline]] bool do_background_work() {
    // A peer that has ended wrote its last frame before, so an empty ring now stays empty.
    if (state_ == State::draining) {
      frames_.stop_pausing();
      if (!collect_remote_copy() && frames_.poll() == Next::none) lose(why_ended());
      return true;
    }
    bool worked = std::exchange(has_events_, false) && read_events();
    while (Chunk* chunk = pop_front(dropped_)) worked |= complete(*chunk, {ChunkStatus::dropped});
    while (!is_closing() && collect_remote_copy()) worked = true;
    if (remote_copies_.has_withdrawn()) {
      while (Chunk* chunk = remote_copies_.give_up()) worked |= complete(*chunk, {ChunkStatus::dropped});
      while (Chunk* chunk = remote_copies_.find_overdue_pull()) {
        sink_->on_released(*chunk);
        worked = true;
      }
      if (!grace_timer_.is_set()) loop().set(grace_timer_, 2ms);
    }
    while (!is_closing() && !unposted_.empty() && remote_copies_.try_post(unposted_.front())) unposted_.pop_front();
    worked |= run_own_chunks();
    if (wants_room_ && !is_closing() && frames_.writer().has_room()) {
      wants_room_ = false;
      sink_->on_room();
      worked = true;
    }
    if (wants_room_ && frames_.writer().has_impossible_reader())
      lose(error_for("claims a place in the ring that no reader can be at"));
    has_background_work_ =
        has_events_ || state_ == State::draining || !own_.empty() || !dropped_.empty() || awaits_peer();
    return worked;
  }

  [[nodiscard]] bool awaits_peer() const noexcept {
    return wants_room_ || !remote_copies_.empty() || !unposted_.empty();
  }

  bool read_events() {
    const ControlSocket::Events events = control_.take_events();
    if (events.violation != nullptr) {
      lose(error_for(events.violation));
      return true;
    }
    for (const std::string& failure : events.failures) sink_->on_fallback("cannot map the peer's region: " + failure);
    if (!events.has_answers) return false;
    own_.splice(own_.begin(), unmapped_);
    for (const Handle& key : events.refused_keys) {
      const auto has_key = [&](const Chunk& chunk) { return chunk.key == key && chunk.method == by_mapping; };
      for (auto found = own_.begin(); (found = std::find_if(own_.begin(), own_.end(), has_key)) != own_.end();) {
        Chunk& chunk = *found;
        chunk.unlink();
        complete(chunk, {ChunkStatus::refused, Refusal::gone});
      }
    }
    return true;
  }

  bool collect_remote_copy() {
    const auto [chunk, word] = remote_copies_.poll();
    if (chunk == nullptr) return false;
    is_peer_helping_ = true;
    if (word.status == ChunkStatus::refused) return complete(*chunk, {word.status, word.refusal});
    if (word.status == ChunkStatus::done) return complete(*chunk, {});
    if (chunk->is_abandoned) return complete(*chunk, {ChunkStatus::dropped});
    if (chunk->method == by_pull) stop_pulling(pull_.there, "at the peer");
    if (chunk->method != by_mapping) return complete(*chunk, {ChunkStatus::unusable});
    chunk->path = this_core;
    own_.push_back(*chunk);
    return true;
  }

  bool run_own_chunks() {
    if (copying_.is_waiting()) return awaits_peer() || !own_.empty();
    std::uint64_t bytes = 0;
    while (bytes < (loop().is_hurried() ? bytes_per_hurried_poll : bytes_per_poll) && !is_closing()) {
      Chunk* chunk = pop_front(own_);
      if (chunk == nullptr && bytes == 0 && unmapped_.empty()) {
        // Waiting counts as work, or the loop could go to sleep on chunks that only this core will ever copy.
        if (wait_for_help_.is_on()) return awaits_peer();
        chunk = steal();
      }
      if (chunk == nullptr) break;
      if (bytes == 0) copying_.begin();
      bytes += chunk->range.bytes + 4 * kib;
      const std::uint64_t began = rough_time_ns();
      const auto outcome = copier_.copy(*chunk);
      // A peer that has been helping gets a little time for its own chunk, since the bytes may be in its cache.
      if (is_peer_helping_) wait_for_help_.begin(std::min(2 * (rough_time_ns() - began), longest_wait_for_help_ns));
      if (outcome && outcome->pull_error != 0) {
        stop_pulling(pull_.here, concat("here: ", system_message(outcome->pull_error)));
      }
      if (outcome && outcome->fallback != nullptr &&
          std::exchange(last_fallback_, outcome->fallback) != outcome->fallback)
        sink_->on_fallback(outcome->fallback);
      // The chunk waits for its memory file. If it failed because the peer is gone, it waits for the lane to close, so
      // that the loss is what gets reported.
      if (!outcome || (outcome->status != ChunkStatus::done && is_peer_gone())) {
        unmapped_.push_back(*chunk);
      } else {
        complete(*chunk, *outcome);
      }
    }
    if (bytes != 0 && !own_.empty()) copying_.give_way();
    if (bytes != 0) copying_.check();
    return bytes != 0;
  }

  /// With nothing else to copy, this core takes back what the peer's has not begun.
  Chunk* steal() {
    const auto is_mapped = [](const Chunk& chunk) { return chunk.method == by_mapping; };
    Chunk* chunk = nullptr;
    if (const auto found = std::find_if(unposted_.begin(), unposted_.end(), is_mapped); found != unposted_.end()) {
      chunk = &*found;
      chunk->unlink();
    } else {
      chunk = remote_copies_.take_back(is_mapped);
    }
    if (chunk == nullptr) return nullptr;
    chunk->path = this_core;
    is_peer_helping_ = false;
    return chunk;
  }

  bool complete(Chunk& chunk, const Copier::Outcome& outcome) {
    chunk.refusal = outcome.refusal;
    sink_->on_chunk(chunk, outcome.status);
    return true;
  }

  void stop_pulling(bool& right, const std::string& detail) {
    if (!std::exchange(right, false)) return;
    capabilities_.routes = describe(config_, pull_, capabilities_.is_peer_trusted).routes;
    sink_->on_fallback(concat("process_vm_readv fails ", detail, ". Heap memory goes through the ring"));
    sink_->on_change();
  }

  WakeUp arm() override {
    if (is_closing()) return WakeUp::certain;
    frames_.stop_pausing();
    frames_.is_polled = false;
    memory_.sweep();
    frames_.publish();  // The peer's `RingTrimmer` needs to see that the ring has been read.
    trimmer_.watch();
    link_->mine().armed = Side::wake_for_frames | (awaits_peer() ? Side::wake_for_progress : 0U);
    return WakeUp::racy;
  }

  void disarm() override {
    frames_.is_polled = true;
    link_->mine().armed.store(0, std::memory_order_relaxed);  // Relaxed: a peer that misses it only rings in vain.
  }

  void on_grace_timer() {
    if (!is_closing()) schedule_background_work();
  }

  void on_socket() {
    if (is_closing()) return;
    if (!control_.receive()) return on_peer_ended();
    has_events_ = true;
    schedule_background_work();
  }

  /// A new watch may be given an event that was queued for one that has just been destroyed.
  void on_process_event() { link_->has_ended() ? on_peer_ended() : process_watch_->await_readable(); }

  void on_peer_ended() {
    if (state_ == State::open) state_ = State::draining;
    bytes_until_liveness_check_ = -1;
    cached_mapping_ = {};
    schedule_background_work();
  }

  [[nodiscard]] Error why_ended() const {
    if (link_->theirs().is_closed) return make_error(Errc::closed, "it closed the connection");
    return make_error(Errc::peer_lost, "its process exited");
  }

  void lose(const Error& cause) {
    if (is_closing()) return;
    close();
    sink_->on_lost(cause);
  }

  void shut_out_peer() noexcept {
    // Like a revocation of every key, for this peer alone. The fence keeps the program's next stores behind it, so a
    // reader that has copied one of those finds the flag afterwards.
    link_->mine().is_closed = true;
    SplitFence::full();
    ::shutdown(link_->socket(), SHUT_WR);
  }

  void start_closing() {
    shut_out_peer();
    finish_closing();
  }

  /// Hands every chunk back. One that the peer is copying has to wait until the peer has stopped.
  void finish_closing() {
    WEFT_ASSERT(state_ == State::closing);
    const bool has_ended = link_->has_ended();
    for (List<Chunk>* list : {&own_, &unmapped_, &unposted_}) dropped_.splice(dropped_.end(), *list);
    while (Chunk* chunk = remote_copies_.take_back([](const Chunk& /*any*/) { return true; }))
      dropped_.push_back(*chunk);
    remote_copies_.withdraw_all();
    for (;;) {
      Chunk* chunk = pop_front(dropped_);
      if (chunk == nullptr) chunk = remote_copies_.poll().chunk;
      if (chunk == nullptr) chunk = remote_copies_.give_up_any(has_ended);
      if (chunk == nullptr) break;
      complete(*chunk, {ChunkStatus::dropped});
    }
    if (!remote_copies_.empty()) return loop().set(closing_timer_, 1ms);
    state_ = State::closed;
    sink_->on_closed();
  }

  LaneSink* sink_ = nullptr;
  State state_ = State::created;
  bool has_background_work_ = false;
  bool wants_room_ = false;
  bool has_events_ = false;
  bool is_peer_helping_ = false;
  bool has_told_of_hurry_ = false;
  bool is_amid_bulk_ = false;  // The ring held more after the last copy for the peer.
  std::int64_t bytes_until_liveness_check_ = bytes_between_liveness_checks;
  TimeShare reading_{loop()};
  TimeShare copying_{loop()};
  Pause wait_for_help_;
  const char* last_fallback_ = nullptr;
  std::shared_ptr<RingLink> link_;
  PeerMemory memory_;
  ControlSocket control_;
  FrameRings frames_;
  PeerCopyRequests remote_copies_;
  Copier copier_;
  KeyTable& keys_;
  const Config& config_;
  PullRights pull_;

  List<Chunk> own_;       // For this core.
  List<Chunk> unmapped_;  // Waiting for their memory file.
  List<Chunk> unposted_;  // For the peer's core, waiting for room in the ring.
  List<Chunk> dropped_;   // Abandoned, and waiting to complete.

  RingTrimmer trimmer_{loop(), frames_.writer()};
  std::optional<Watch> process_watch_;
  Deferred start_closing_{Callback::to<&ShmLane::start_closing>(this)};
  Timer grace_timer_{Callback::to<&ShmLane::on_grace_timer>(this)};
  Timer closing_timer_{Callback::to<&ShmLane::finish_closing>(this)};
};

}  // namespace

std::unique_ptr<Lane> make_lane(const Environment& environment, std::shared_ptr<RingLink> link, PullRights pull) {
  return std::make_unique<ShmLane>(environment, std::move(link), pull);
}

}  // namespace weft::detail::shm
