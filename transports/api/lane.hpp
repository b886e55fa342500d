// A lane: one way to reach one peer. It is all that a protocol knows of a transport.
//
// A lane has up to three roles, and a protocol depends only on the one that it uses:
//
//   BulkLane      chunks move bytes between local memory and the memory behind a key, in no order. Every lane is one.
//   FrameChannel  frames are small, and arrive whole, in order and exactly once, whichever paths die.
//   DirectAccess  small copies and atomics that need nothing of the peer's worker.
//
// A lane knows nothing of tags, lists or striping. tests/conformance holds every lane to this contract.
//
// Each lane is a completion-queue poller in its worker's loop. It calls its sink only from there, never from inside
// one of the functions below, and the sink may call any of them.
#pragma once

#include <weft/metrics.hpp>

#include <string>

#include "transports/api/cached_mapping.hpp"

namespace weft::detail {

enum class AtomicKind : std::uint8_t { add, swap, compare_swap };

struct AtomicRequest {
  AtomicKind kind = AtomicKind::add;
  std::uint64_t operand = 0;
  std::uint64_t expected = 0;

  /// Uses the processor's own instructions, so the request is atomic with those of every other lane. Gives the old
  /// value.
  std::uint64_t apply(std::byte* word) const noexcept {
    // Sequentially consistent: the change follows the data that it may signal, and precedes the caller's check for
    // sleeping watchers.
    const std::atomic_ref target{*reinterpret_cast<std::uint64_t*>(word)};
    if (kind == AtomicKind::add) return target.fetch_add(operand);
    if (kind == AtomicKind::swap) return target.exchange(operand);
    std::uint64_t seen = expected;
    target.compare_exchange_strong(seen, operand);
    return seen;
  }
};

/// An atomic that the peer's card may apply. Its owner lends it to the lane until the outcome.
class LaneAtomic : public Link<LaneAtomic> {
 public:
  /// An atomic that is `declined` was not applied, and has to go to the peer's worker. One `in_doubt` may have been.
  enum class Outcome : std::uint8_t { applied, declined, in_doubt };
  virtual void on_outcome(Outcome outcome, std::uint64_t before) = 0;

  Handle key;
  std::uint64_t offset;
  AtomicRequest request;

 protected:
  LaneAtomic(const Handle& handle, std::uint64_t at, const AtomicRequest& what) noexcept
      : key(handle), offset(at), request(what) {}
  ~LaneAtomic() = default;
};

/// Receives the events of one lane.
class LaneSink {
 public:
  /// `frame` is valid until the call returns. It may lie in memory that the peer can write: copy before checking.
  /// Returning false asks the lane to end its batch, so that the application can post receives before the next frame.
  /// A lane may ignore that.
  virtual bool on_frame(Bytes frame) = 0;
  /// `reserve` may succeed again.
  virtual void on_room() = 0;
  /// The frames up to `mark` have left, and would arrive even if this process stopped driving its worker.
  virtual void on_sent(std::uint64_t mark) = 0;
  virtual void on_chunk(Chunk& chunk, ChunkStatus status) = 0;
  /// A chunk that `abandon` could not free has let go of its local bytes, ahead of its completion.
  virtual void on_released(Chunk& /*chunk*/) {}
  /// A write of the peer's that has a tally has landed whole.
  virtual void on_landed(std::uint32_t /*tally*/, std::uint64_t /*bytes*/) {}
  /// The paths or routes in the capabilities have changed.
  virtual void on_change() = 0;
  virtual void on_path_lost(const std::string& reason) = 0;
  /// A slower way has to stand in.
  virtual void on_fallback(const std::string& reason) = 0;
  /// The peer is gone, and all its frames were delivered. The lane goes on to close.
  virtual void on_lost(const Error& cause) = 0;
  /// The same, where the network has gone silent: the peer may live, and another network may still reach it.
  virtual void on_unreachable(const Error& cause) { on_lost(cause); }
  /// The network has been silent for a while, and `on_unreachable` may follow.
  virtual void on_doubt() {}
  /// The last call: every chunk has completed, and the lane may be destroyed once the call has returned.
  virtual void on_closed() = 0;

 protected:
  ~LaneSink() = default;
};

/// Whether a frame may wait for others to share its system call. Only a frame that a future waits for may.
enum class Urgency : std::uint8_t { now, may_wait };

class FrameChannel {
 public:
  /// A short frame is a head of two words and a body of at most so many bytes. Its calls, like UCX's "short" ones, take
  /// and give all in registers.
  static constexpr std::size_t max_short_bytes = 40;
  using ShortHead = std::array<std::uint64_t, 2>;
  struct ShortSizes {
    std::uint32_t first;
    std::uint32_t second;
  };
  struct ShortReceived {
    std::uint64_t second_word = 0;
    std::uint32_t size = 0;  ///< Of the body.
    bool is_taken = false;
  };

  /// Room for one frame of 1 to `max_frame` bytes, and then `commit` must follow. Null while the lane is busy, and then
  /// `on_room` follows.
  virtual std::byte* reserve(std::size_t size) = 0;
  /// Sends the reserved frame. Returns 0 if it has left, and otherwise the mark that `on_sent` will reach.
  virtual std::uint64_t commit(Urgency urgency) = 0;

  /// Optional: `reserve` and `commit` in one call, for a short frame whose body is in two parts. After true the frame
  /// has left. False has changed nothing.
  virtual bool try_send_short(ShortHead head, const std::byte* first, const std::byte* second,
                              ShortSizes sizes) noexcept;
  /// Optional: `peek_frame` and `skip_frame` in one call. It may take the next frame if that is short, its body fits
  /// `body`, and its head equals `wanted` in all of the first word and in the bits of `mask` in the second.
  virtual ShortReceived try_receive_short(ShortHead wanted, std::uint64_t mask, std::span<std::byte> body) noexcept;

  /// The next frame, if the lane can show it without a system call, so that a receive can take it and need no state.
  /// Only outside a turn of the loop. `skip_frame` may follow, and then the sink never sees that frame.
  virtual Bytes peek_frame() { return {}; }
  virtual void skip_frame() {}
  /// Optional: true if the sink has had every frame that the peer has committed up to now.
  virtual bool has_delivered_all() noexcept { return false; }
  /// Says that the next frame names this key of ours, so that the lane can send ahead what the peer needs to use it.
  virtual void announce(const Handle& /*window*/) {}

 protected:
  ~FrameChannel() = default;
};

class BulkLane {
 public:
  [[nodiscard]] const Capabilities& capabilities() const noexcept { return capabilities_; }

  /// Whether a conditional route should take the transfer that `whole` describes, in an operation of so many bytes.
  [[nodiscard]] virtual bool suits(const Chunk& /*whole*/, std::uint64_t /*operation_bytes*/) const { return false; }
  /// The rails that suit the two buffers of the transfer that `whole` describes. The lane may begin to connect more,
  /// and give none meanwhile. `on_change` follows then.
  [[nodiscard]] virtual RailSet rails_for(const Chunk& /*whole*/) { return all_rails; }
  /// Whether the peer's loop is hurried, where the steps that it takes are this side's chunks and frames.
  [[nodiscard]] virtual bool is_peer_hurried() const noexcept { return false; }
  /// Whether a card moves all the chunks that are posted now, so that none waits for the peer's worker.
  [[nodiscard]] virtual bool moves_chunks_alone() const noexcept { return false; }
  /// Starts a chunk, within the lane's limits and on a path that is up. It completes exactly once, whatever happens.
  virtual void post(Chunk& chunk) = 0;
  /// While it is corked, a lane may hold chunks back so as to start them together.
  virtual void cork(bool /*is_corked*/) {}
  /// Gives up on a posted chunk. True if its local bytes and segments are free now; if not, the sink hears when.
  virtual bool abandon(Chunk& chunk) = 0;

 protected:
  ~BulkLane() = default;
  Capabilities capabilities_;
};

/// From each function, false means only "not this way": the peer's memory was not changed unless the key ended
/// meanwhile, and chunks or frames will either work or say why not.
class DirectAccess {
 public:
  /// Finishes inside the call.
  virtual bool copy_now(Direction /*direction*/, const Handle& /*key*/, const Segment& /*segment*/) { return false; }
  /// To be tried before `copy_now`, which fills it.
  [[nodiscard]] CachedMapping& cached_mapping() noexcept { return cached_mapping_; }
  /// Finishes inside the call, and gives the word's old value in `before`.
  virtual bool atomic_now(const Handle& /*key*/, std::uint64_t /*offset*/, const AtomicRequest& /*request*/,
                          std::uint64_t& /*before*/) {
    return false;
  }
  /// Hands an atomic to the peer's card. After true, `on_outcome` follows exactly once.
  virtual bool post_atomic(LaneAtomic& /*atomic*/) { return false; }

 protected:
  ~DirectAccess() = default;
  CachedMapping cached_mapping_;
};

/// A lane takes a further role by deriving publicly from it too.
class Lane : public BulkLane, Immovable {
 public:
  virtual ~Lane() = default;

  // Null if the lane lacks the role. Finding it is slow, so callers keep the pointer.
  [[nodiscard]] FrameChannel* frames() noexcept { return dynamic_cast<FrameChannel*>(this); }
  [[nodiscard]] DirectAccess* direct() noexcept { return dynamic_cast<DirectAccess*>(this); }

  /// Until then the lane is silent.
  virtual void start(LaneSink& sink) = 0;
  /// Looks, without waiting, whether the peer is known to be gone. If so, `on_lost` follows.
  virtual bool is_peer_gone() { return false; }
  [[nodiscard]] virtual RdmaMetrics rdma_metrics() const noexcept { return {}; }
  /// Takes no more work, delivers no more frames, and lets those that were committed drain for a short while.
  /// `on_closed` follows. A second call changes nothing.
  virtual void close() = 0;

 protected:
  Lane() = default;
};

}  // namespace weft::detail
