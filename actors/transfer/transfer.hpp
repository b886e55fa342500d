// A transfer: the segments of one operation that lie behind one key, on their way in one direction.
// Puts, reads and rendezvous all move their bytes this way. A striper or the packer does the moving.
#pragma once

#include "actors/peer/peer_services.hpp"
#include "actors/selection/route_selector.hpp"
#include "actors/transfer/path_picker.hpp"

namespace weft::detail {

class Transfer;
class Striper;
class TransferRouter;

/// Cuts a list of segments into consecutive ranges.
class SegmentCursor {
 public:
  SegmentCursor() = default;
  /// No segment is empty, and together they hold `bytes`.
  SegmentCursor(std::span<const Segment> segments, std::uint64_t bytes) noexcept : at_(segments.data()), left_(bytes) {}

  [[nodiscard]] std::uint64_t left() const noexcept { return left_; }

  /// The next range of at most `max_segments` whose bytes, with `overhead` more for each segment, fit in `room`.
  SegmentRange take(std::uint64_t room, std::size_t max_segments, std::uint64_t overhead = 0) noexcept {
    SegmentRange range{at_, skip_, 0, 0};
    std::uint64_t skip = skip_;
    const Segment* at = at_;
    for (; range.bytes < left_ && range.count < max_segments && room > overhead; ++at, skip = 0) {
      const std::uint64_t rest = at->size - skip;
      room -= overhead;
      ++range.count;
      if (rest > room) {
        range.bytes += room;
        skip += room;
        break;
      }
      room -= rest;
      range.bytes += rest;
    }
    at_ = at;
    skip_ = skip;
    left_ -= range.bytes;
    return range;
  }

 private:
  const Segment* at_ = nullptr;
  std::uint64_t skip_ = 0;
  std::uint64_t left_ = 0;
};

inline std::byte* put_extent(std::byte* to, const Segment& segment) noexcept {
  return put_bytes(to, bytes_of(PackedExtent{segment.offset, static_cast<std::uint32_t>(segment.size)}));
}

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
  /// Whether bytes that have been posted once may be written again.
  enum class Repeat : std::uint8_t {
    allowed,
    undecided,  ///< The owner calls `resume` when it knows.
    needless,   ///< All of the transfer has landed, and the peer's program may be using it.
  };

  class Owner {
   public:
    /// The transfer has failed, let go of its buffer, or settled. Never called from inside `start` or `abort`.
    virtual void on_transfer(Transfer& transfer) = 0;
    /// All bytes of a transfer with a tally are in the lane for the first time. This may be called from inside
    /// `start`, and must not touch any transfer.
    virtual void on_all_posted() {}
    /// Asked before a lost chunk goes again, and before the transfer takes another route. It must not touch any
    /// transfer.
    virtual Repeat ask_to_repeat() { return Repeat::allowed; }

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
    Priority priority = Priority::by_size;
    std::uint32_t tally = 0;  ///< As in `Chunk`.

    /// Fills in all of a chunk but its range and its route.
    void describe(Chunk& chunk) const noexcept;
  };

  /// A transfer that its route has `declined` takes another by itself. Only one of pages settles so, with nothing
  /// moved.
  enum class Outcome : std::uint8_t { success, declined, refused, aborted, failed };

  /// The transfer must be settled, as a new one is.
  void start(TransferRouter& router, Owner& owner, const Plan& plan, Protocol protocol,
             RouteSelector::Limit limit = RouteSelector::Limit::as_set);
  /// Starts nothing more, and lets go of the buffer as soon as possible. The transfer may be settled on return.
  void abort() {
    if (!is_settled()) fail(Outcome::aborted);
    end_trial();
  }

  /// Asks the owner again, if it was `undecided`. The transfer may be gone on return.
  void resume();

  /// Whether nothing of the transfer is in flight, so that it may be destroyed or started again.
  [[nodiscard]] bool is_settled() const noexcept { return !is_linked() && chunks_.empty() && id_ == 0; }
  [[nodiscard]] bool holds_buffer() const noexcept;
  [[nodiscard]] bool is_urgent() const noexcept { return is_urgent_; }
  /// The outcome so far. `success` is final only once the transfer is settled.
  [[nodiscard]] Outcome outcome() const noexcept { return outcome_; }
  [[nodiscard]] Refusal refusal() const noexcept { return refusal_; }
  /// The cause of `Outcome::failed`. If the peer's memory has failed, `refusal` is set too.
  [[nodiscard]] const Error& failure() const noexcept { return failure_; }
  /// Whether any byte may have reached the destination.
  [[nodiscard]] bool has_moved_bytes() const noexcept { return has_moved_bytes_; }
  /// The bytes that are yet to be handed to the lane, unless the transfer goes in frames.
  [[nodiscard]] std::optional<std::uint64_t> left_to_stripe() const noexcept {
    return striper_ != nullptr ? std::optional{cursor_.left()} : std::nullopt;
  }
  /// How many chunks the lane with the peer's frames has been given, which is none if the transfer goes in frames.
  /// Empty if it takes another lane, or if any bytes have had to go again.
  [[nodiscard]] std::optional<std::uint64_t> first_chunks() const noexcept;
  /// Whether a card moves it, with no help from the peer's worker.
  [[nodiscard]] bool goes_on_alone() const noexcept;
  /// The id of a packed put whose frames are all in the lane, so that the next frame follows them. Otherwise 0.
  [[nodiscard]] std::uint64_t id_if_all_sent() const noexcept {
    return plan_.direction == Direction::write && !is_linked() ? id_ : 0;
  }
  /// The row that counts the transfer's bytes.
  [[nodiscard]] MetricsRow& metrics_row() const noexcept { return *metrics_row_; }

 private:
  friend class Striper;
  friend class Packer;

  [[nodiscard]] bool has_failed() const noexcept { return outcome_ > Outcome::declined; }
  void take(const RouteChoice& choice);
  void fail(Outcome outcome, Refusal refusal = Refusal::none, const Error& cause = {});
  void end_trial();
  Repeat ask_to_repeat() {
    const Repeat answer = owner_->ask_to_repeat();
    is_held_ = answer == Repeat::undecided;
    return answer;
  }
  /// The packer or the striper calls this last, after each completion. The transfer may be gone on return.
  void review(bool has_changed);
  /// They call this after each frame or new chunk.
  void on_posted() {
    if (plan_.tally != 0 && cursor_.left() == 0 && !is_repeated_) owner_->on_all_posted();
  }
  void on_answer(const Answer& answer) override;

  TransferRouter* router_ = nullptr;
  Owner* owner_ = nullptr;
  Plan plan_;
  SegmentCursor cursor_;
  Protocol protocol_ = Protocol::put;
  Outcome outcome_ = Outcome::success;
  Refusal refusal_ = Refusal::none;
  bool is_urgent_ = false;
  bool is_streaming_ = false;
  bool has_moved_bytes_ = false;
  bool is_repeated_ = false;  // Its first route has declined it.
  bool is_held_ = false;      // It waits for `resume`.
  bool is_optional_ = false;  // The constants say frames, so it is no fallback if a route declines it.
  RouteTrials::Ticket ticket_;
  Error failure_;
  MetricsRow* metrics_row_ = nullptr;
  std::uint64_t turn_bytes_ = 0;  // Started since the transfer came to the front of its queue.

  // When striped.
  Striper* striper_ = nullptr;
  std::uint8_t method_ = 0;
  bool is_conditional_ = false;
  bool has_lost_chunk_ = false;
  std::uint64_t chunks_cut_ = 0;
  PathPicker::Demand demand_{};
  List<StripedChunk, Transfer> chunks_;

  // When packed.
  std::uint64_t id_ = 0;
  SegmentCursor answer_cursor_;
  unsigned reads_unanswered_ = 0;
};

}  // namespace weft::detail
