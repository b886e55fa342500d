// A transfer: the segments of one operation that lie behind one key, on their way in one direction.
// Puts, reads and rendezvous all move their bytes this way. A striper or the packer does the moving.
#pragma once

#include "actors/peer/peer_services.hpp"
#include "actors/selection/route_selector.hpp"
#include "actors/transfer/segment_cursor.hpp"

namespace weft::detail {

class Transfer;
class TransferRouter;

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
    std::uint64_t bytes = 0;              ///< Never 0.
    Location local{};
    Location remote{};
    const RegionState* shared = nullptr;
    /// If set, the lane follows these pages in place of `key` and `segments`.
    const PagePlan* pages = nullptr;
    bool spares_kernels = false;
    bool spans_regions = false;
    std::span<const Ref<RegionState>> regions{};  ///< As in `Chunk`.
    OperationKind kind = OperationKind::staging;  ///< The bytes are counted under this kind.
    std::uint64_t operation_bytes = 0;  ///< Of all the transfers that go through the cache together with this one.

    /// Fills in all of a chunk but its range and its route.
    void describe(Chunk& chunk) const noexcept;
  };

  enum class Outcome : std::uint8_t { success, refused, aborted, failed };

  /// The transfer must be settled, as a new one is.
  void start(TransferRouter& router, Owner& owner, const Plan& plan, Protocol protocol,
             RouteSelector::Limit limit = RouteSelector::Limit::as_set);
  /// Starts nothing more, and lets go of the buffer as soon as possible. The transfer may be settled on return.
  void abort();

  /// Whether nothing of the transfer is in flight, so that it may be destroyed or started again.
  [[nodiscard]] bool is_settled() const noexcept { return !is_linked() && chunks_.empty() && id_ == 0; }
  [[nodiscard]] bool holds_buffer() const noexcept;
  /// The outcome so far. `success` is final only once the transfer is settled.
  [[nodiscard]] Outcome outcome() const noexcept { return outcome_; }
  [[nodiscard]] Refusal refusal() const noexcept { return refusal_; }
  /// The cause of `Outcome::failed`. If the peer's memory has failed, `refusal` is set too.
  [[nodiscard]] const Error& failure() const noexcept { return failure_; }
  /// Whether the lane could not take the pages of a settled transfer, so that nothing has moved.
  [[nodiscard]] bool is_declined() const noexcept { return needs_other_route_; }
  /// Whether any byte may have reached the destination.
  [[nodiscard]] bool has_moved_bytes() const noexcept { return has_moved_bytes_; }
  /// The id of a packed put whose frames are all in the lane, so that the next frame follows them. Otherwise 0.
  [[nodiscard]] std::uint64_t id_if_all_sent() const noexcept {
    return plan_.direction == Direction::write && !is_linked() ? id_ : 0;
  }
  /// The row that counts the transfer's bytes.
  [[nodiscard]] MetricsRow& metrics_row() const noexcept { return *metrics_row_; }

 private:
  friend class Striper;
  friend class Packer;
  enum class Mover : std::uint8_t { none, packer, striper };

  void take(const RouteChoice& choice);
  void fail(Outcome outcome, Refusal refusal = Refusal::none);
  void fail(const Error& cause);
  /// The packer or the striper calls this last, after each completion. The transfer may be gone on return.
  void review(bool has_changed);
  void on_answer(const Answer& answer) override;

  TransferRouter* router_ = nullptr;
  Owner* owner_ = nullptr;
  Plan plan_;
  SegmentCursor cursor_;
  Protocol protocol_ = Protocol::put;
  Outcome outcome_ = Outcome::success;
  Refusal refusal_ = Refusal::none;
  bool is_streaming_ = false;
  Mover mover_ = Mover::none;
  bool has_moved_bytes_ = false;
  Error failure_;
  MetricsRow* metrics_row_ = nullptr;
  std::uint64_t turn_bytes_ = 0;  // Started since the transfer came to the front of its queue.

  // When striped.
  std::size_t lane_ = 0;
  std::uint8_t method_ = 0;
  bool is_striped_ = false;
  bool is_conditional_ = false;
  bool needs_other_route_ = false;
  unsigned first_rank_ = 0;
  unsigned end_rank_ = 0;
  std::uint64_t head_start_ = 0;
  List<StripedChunk, Transfer> chunks_;

  // When packed.
  std::uint64_t id_ = 0;
  SegmentCursor answer_cursor_;
  unsigned reads_unanswered_ = 0;
};

}  // namespace weft::detail
