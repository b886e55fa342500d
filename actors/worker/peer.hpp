// One connection, as its worker sees it: the lanes, and the protocol actors that share them.
//
// open -> closing -> ended -> gone. Closing is graceful: each side sends `Close` once its own operations are done,
// and serves the other's until then. A peer that is lost ends at once. It is gone when its lanes have handed every
// chunk back, and is deleted when no handle or unreceived message refers to it.
#pragma once

#include <weft/endpoint.hpp>

#include "actors/message/inbox.hpp"
#include "actors/message/send_queue.hpp"
#include "actors/rma/inflight_ops.hpp"
#include "actors/rma/memory_server.hpp"
#include "actors/rma/note_guard.hpp"
#include "actors/rma/put_fence.hpp"
#include "actors/transfer/packer.hpp"
#include "actors/transfer/striper.hpp"
#include "engine/memory/region_state.hpp"
#include "engine/runtime/executor.hpp"
#include "transports/connect/connection.hpp"

namespace weft::detail {

namespace shm {
class FramePipe;
}

class GpuLane;
class WorkerCore;

class Peer final : public HandleCount, public Link<Peer> {
 public:
  /// Waits until the peer is gone.
  class CloseWaiter : public Link<CloseWaiter> {
   public:
    /// `cause` is empty after a close by either side.
    virtual void on_gone(const Error& cause) = 0;

   protected:
    ~CloseWaiter() = default;
  };

  Peer(WorkerCore& owner, Connection connection);
  ~Peer();

  /// Null for an empty one.
  static Peer* of(const Endpoint& endpoint) noexcept { return static_cast<Peer*>(Internals::peer(endpoint).get()); }

  // These never change, so any thread may read them.
  alignas(cache_line) Executor& executor;
  Domain& domain;
  const ContextId context;
  WorkerCore& worker;
  const Config& config;
  const std::string name;
  const std::string worker_name;  ///< The peer's.
  const std::string no_gpu_lane;  ///< Why, or empty if there is one.
  const bool is_authenticated;
  const bool has_shared_frames;  ///< As in `Capabilities`.

  /// Null until the connection has ended, and then what mourners are told. Any thread may call.
  [[nodiscard]] const Error* published_verdict() const noexcept {
    // Acquire: sees `verdict_`, which never changes after the release store in `end`.
    return has_verdict_.load(std::memory_order_acquire) ? &verdict_ : nullptr;
  }

  // The rest is the worker's.
  [[nodiscard]] Endpoint handle() noexcept {
    add_handles(1);
    return counted_handle();
  }
  /// For one of many between two turns. The worker counts a stock of them at once, and takes those back into it that
  /// its own thread drops. Otherwise each would cost two locked instructions, which can halve the rate of messages.
  [[nodiscard]] Endpoint handle_from_stock() noexcept {
    if (stock_ <= 1) [[unlikely]]
      fill_stock();
    --stock_;
    return counted_handle();
  }

  [[nodiscard]] bool is_open() const noexcept { return phase_ == Phase::open; }
  [[nodiscard]] bool has_ended() const noexcept { return phase_ >= Phase::ended; }
  /// While it is closing, what kernels had posted before still goes out.
  [[nodiscard]] bool takes_kernel_posts() const noexcept { return !has_ended() && !has_sent_close_; }
  /// Asks the lane, which may know before the loop has noticed.
  [[nodiscard]] bool is_gone() { return has_ended() || message_lane_->is_peer_gone(); }
  [[nodiscard]] Error why_not_open() const;
  [[nodiscard]] Error forbidden_fallback() const;

  [[gnu::always_inline]] bool try_shortcut(Direction direction, const Handle& key, const Segment& segment) noexcept {
    return direct_ != nullptr && direct_->cached_mapping().try_copy(direction, key, segment);
  }
  bool try_copy_now(Direction direction, const Handle& key, const Segment& segment) {
    return try_shortcut(direction, key, segment) ||
           (may_copy_now_ && fence.is_open() && direct_->copy_now(direction, key, segment));
  }
  /// Only `copy_now` opens the shortcut again, so the fastest puts need not look at the fence.
  void block_puts(PutFence::Entry& failed_put) noexcept {
    fence.block(failed_put);
    if (direct_ != nullptr) direct_->cached_mapping().copies_left = 0;
  }
  bool try_atomic_now(const Handle& key, std::uint64_t offset, const AtomicRequest& request, std::uint64_t& before) {
    return inflight.served_atomics == 0 && direct_ != nullptr && direct_->atomic_now(key, offset, request, before);
  }
  bool try_post_atomic(LaneAtomic& atomic) { return direct_ != nullptr && direct_->post_atomic(atomic); }
  // Only while the peer has not ended.
  [[nodiscard]] FrameChannel& frames() const noexcept { return *frames_; }
  [[nodiscard]] Lane& message_lane() const noexcept { return *message_lane_; }
  Striper& striper(std::size_t lane) noexcept;
  [[nodiscard]] const Lane& lane(std::size_t index) const noexcept;
  /// Null if there is none.
  [[nodiscard]] GpuLane* gpu_lane() const noexcept;
  void cork(bool is_corked);
  /// Has a flush or a close wait for what kernels have posted so far.
  void await_kernel_posts();

  /// Keeps the peer from being gone, for work that outlives its end: a rendezvous, or a copy on a GPU.
  void hold() noexcept { ++holds_; }
  void let_go() noexcept {
    if (--holds_ == 0 && has_ended()) review_soon();
  }

  /// Starts a graceful close, unless one has begun.
  void close();
  /// Ends the connection at once. `cause` is what its operations and mourners are told.
  void cut(const Error& cause);
  void await_end(CloseWaiter& waiter);
  /// Looks, at the end of the turn, whether the next phase has come.
  void review_soon() noexcept { loop.defer(review_); }

  [[nodiscard]] std::string explain() const;
  /// Adds what outlasts the connection: all but its name and its paths.
  void add_totals_to(Metrics& total) const;
  [[nodiscard]] Metrics snapshot() const;

 private:
  enum class Phase : std::uint8_t { open, closing, ended, gone };
  class LaneBinding;

  alignas(cache_line) Phase phase_ = Phase::open;
  bool may_copy_now_;
  Lane* message_lane_;
  FrameChannel* frames_;
  DirectAccess* direct_;
  std::int64_t stock_ = 0;

 public:
  shm::FramePipe* frame_pipe;  ///< The lane's, while the peer is open.
  EventLoop& loop;
  PeerMetrics metrics;
  Outbox outbox;
  SendQueue send_queue;
  Inbox inbox;
  InflightOps inflight;
  PutFence fence{loop};
  NoteGuard note_guard{loop};
  Packer packer;
  MemoryServer server;
  GpuServer gpu_server{*this};
  IdTable<PendingRequest> requests;
  RouteSelector selection;

 private:
  Endpoint counted_handle() noexcept {
    Endpoint endpoint;
    Internals::peer(endpoint) = Ref<HandleCount>::adopt(this);
    return endpoint;
  }
  void add_handles(std::int64_t count) noexcept {
    if (add(count) == 0) [[unlikely]]
      on_first_handle();
  }
  [[gnu::noinline]] void on_first_handle() noexcept;
  [[gnu::noinline]] void fill_stock() noexcept;
  void clear_stock() noexcept;
  void drop() noexcept override;
  [[gnu::noinline]] void on_last_dropped() noexcept;
  void on_handle_dropped();
  ProtocolViolation dispatch(Bytes frame);
  void on_replies_unread();
  void select();
  void note_fallback(const std::string& reason);
  void begin_closing();
  void on_close_timeout();
  void on_idle();
  void end(const Error& cause, const Error& verdict);
  void review();
  void add_paths_to(Metrics& total) const;

  std::vector<std::unique_ptr<LaneBinding>> lanes_;
  std::vector<std::string> fallbacks_;
  std::vector<PathMetrics> last_paths_;
  unsigned handles_ = 0;  // Rises of their count from zero, whose fall the worker has not yet heard of.
  unsigned holds_ = 0;
  bool may_use_gpus_;
  bool has_sent_close_ = false;
  bool has_heard_close_ = false;
  bool is_ending_by_choice_ = false;  // This side closed first, and has not lost the peer since.
  Error cause_;                       // Why operations fail, once it has ended.
  Error verdict_;                     // What mourners are told.
  std::atomic<bool> has_verdict_{false};
  List<CloseWaiter> close_waiters_;
  Timer close_timer_{Callback::to<&Peer::on_close_timeout>(this)};
  Deferred clear_stock_{Callback::to<&Peer::clear_stock>(this)};
  Deferred review_{Callback::to<&Peer::review>(this)};
};

}  // namespace weft::detail
