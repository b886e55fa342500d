// A transfer: the segments of one operation that lie behind one key, on their way in one direction.
// Puts, reads and rendezvous all move their bytes this way. A striper or the packer does the moving.
#pragma once

#include "actors/metrics/peer_metrics.hpp"
#include "actors/selection/route_selector.hpp"
#include "actors/transfer/segment_cursor.hpp"

namespace weft::detail {

class Peer;
class Transfer;

/// Waits for an `Answer` frame.
class PendingRequest {
 public:
  virtual void on_answer(const Answer& answer) = 0;

 protected:
  ~PendingRequest() = default;
};

/// A chunk, with what its striper has to remember.
struct StripedChunk final : Chunk, Link<Transfer>, Pooled {
  Transfer* transfer = nullptr;
  std::uint32_t posted_path = 0;
  Clock::time_point posted_at;
  bool is_posted = false;
  bool holds_buffer = true;
};

class Transfer final : public Link<Transfer>, PendingRequest, Immovable {
 public:
  class Owner {
   public:
    /// The transfer has failed, let go of its buffer, or settled. Never called from inside `start` or `abort`.
    virtual void on_transfer(Transfer& transfer) = 0;

   protected:
    ~Owner() = default;
  };

  struct Plan {
    Direction direction = Direction::write;
    Handle key{};
    std::span<const Segment> segments{};  ///< They must last while the transfer holds its buffer.
    std::uint64_t bytes = 0;              ///< Not 0.
    Location local{};
    Location remote{};
    const RegionState* shared = nullptr;
    const PagePlan* pages =
        nullptr;  ///< If set, it stands for the key and the segments, which are one of the whole size.
    bool spares_kernels = false;
    bool spans_regions = false;
    std::span<const Ref<RegionState>> regions{};  ///< As in `Chunk`.
    OperationKind kind = OperationKind::staging;  ///< Whose bytes they count as.
    std::uint64_t operation_bytes = 0;  ///< Of all the transfers that go through the cache together with this one.

    /// Fills in all of a chunk but its range and its way.
    void describe(Chunk& chunk) const noexcept;
  };

  /// The way that a transfer would take first.
  [[nodiscard]] static const RouteChoice& way_for(const Peer& peer, const Plan& plan,
                                                  RouteSelector::Limit limit = RouteSelector::Limit::as_set);

  enum class Outcome : std::uint8_t { success, refused, aborted, failed };

  /// It must be settled, as a new one is.
  void start(Peer& peer, Owner& owner, const Plan& plan, Protocol protocol,
             RouteSelector::Limit limit = RouteSelector::Limit::as_set);
  /// Starts nothing more, and lets go of the buffer as soon as it can. It may be settled on return.
  void abort();

  /// Nothing of it is in flight any more, so it may be destroyed.
  [[nodiscard]] bool is_settled() const noexcept { return !is_linked() && pieces_.empty() && id_ == 0; }
  [[nodiscard]] bool holds_buffer() const noexcept;
  /// So far; `success` is final only once it is settled.
  [[nodiscard]] Outcome outcome() const noexcept { return outcome_; }
  [[nodiscard]] Refusal refusal() const noexcept { return refusal_; }
  /// For `Outcome::failed`. If it is the peer that failed, there is a refusal too.
  [[nodiscard]] const Error& failure() const noexcept { return failure_; }
  /// For a page plan that has settled: the lane could not take it, so nothing has moved.
  [[nodiscard]] bool is_declined() const noexcept { return must_repack_; }
  /// Whether any byte may have reached the destination.
  [[nodiscard]] bool has_moved_bytes() const noexcept { return has_moved_bytes_; }
  /// For a packed put whose frames are all in the lane, its id. A frame sent now follows them directly.
  [[nodiscard]] std::uint64_t id_if_all_sent() const noexcept {
    return plan_.direction == Direction::write && !is_linked() ? id_ : 0;
  }
  /// Where its bytes were counted.
  [[nodiscard]] MetricsRow& metrics_row() const noexcept { return *metrics_row_; }

 private:
  friend class Striper;
  friend class Packer;
  void take(const RouteChoice& way);
  void fail(Outcome outcome, Refusal refusal = Refusal::none);
  void fail(const Error& cause);
  /// A mover calls this last, after each completion. The transfer may be gone on return.
  void review(bool has_changed);
  void on_answer(const Answer& answer) override;

  Peer* peer_ = nullptr;
  Owner* owner_ = nullptr;
  Plan plan_;
  SegmentCursor cursor_;
  Protocol protocol_ = Protocol::put;
  Outcome outcome_ = Outcome::success;
  Refusal refusal_ = Refusal::none;
  bool is_streaming_ = false;
  bool is_packed_ = false;
  bool has_moved_bytes_ = false;
  Error failure_;
  MetricsRow* metrics_row_ = nullptr;
  std::uint64_t turn_bytes_ = 0;  // Started since it came to the front of its queue.

  // When striped.
  std::size_t lane_ = 0;
  std::uint8_t method_ = 0;
  bool is_striped_ = false;
  bool is_conditional_ = false;
  bool must_repack_ = false;
  unsigned first_rank_ = 0;
  unsigned end_rank_ = 0;
  std::uint64_t handicap_ = 0;
  List<StripedChunk, Transfer> pieces_;

  // When packed.
  std::uint64_t id_ = 0;
  SegmentCursor landing_;
  unsigned reads_unanswered_ = 0;
};

}  // namespace weft::detail
