// One cache line that the two ends pass back and forth, so that a small reply returns in the line that brought the
// request. A ring's slot crosses between the cores twice for each frame, to be written and to be read. This line
// crosses once, which takes a quarter or more off the latency of a small message.
//
// The end that has taken the last frame from the slot owns it, and may put one frame there: a small one whole, and of a
// larger one the size, while its bytes lie among the ring's data. That frame carries the number of ring frames that
// precede it, so the order of all frames holds.
//
// Polling the slot while the other end is writing its reply would pull the line away, and cost a further crossing. So
// each end estimates how long replies take, and does not poll before then.
#pragma once

#include "engine/runtime/consumer_backoff.hpp"
#include "transports/shm/link.hpp"

namespace weft::detail::shm {

class PingPongSlot {
 public:
  /// Copying a larger frame takes so long that a crossing does not matter.
  static constexpr std::size_t largest_frame = 8 * kib;

  /// Side 0 owns the slot first.
  PingPongSlot(Slot& slot, unsigned side) noexcept
      : slot_(slot), mine_(1 + side), theirs_(2 - side), state_(side == 0 ? State::owned : State::with_peer) {}

  [[nodiscard]] bool has_room(std::size_t size) const noexcept {
    return state_ == State::owned && size <= largest_frame;
  }
  /// After `has_room`. Gives the room for a frame that fits the slot. `commit` must follow.
  std::byte* reserve(std::size_t size) noexcept {
    state_ = State::reserved;
    size_ = static_cast<std::uint32_t>(size);
    return slot_.bytes.data();
  }
  [[nodiscard]] bool is_reserved() const noexcept { return state_ == State::reserved; }
  [[nodiscard]] std::size_t reserved_size() const noexcept { return size_; }
  /// Sends the reserved frame, which follows the first `written` frames of the ring.
  void commit(std::uint32_t written) noexcept {
    slot_.size.store(size_, std::memory_order_relaxed);  // Relaxed, here and in `read_size`: the sequence orders it.
    hint_release(&slot_.sequence);
    // Release: publishes the size and the bytes to the acquire load in `has_arrived`.
    slot_.sequence.store(mark(written, mine_), std::memory_order_release);
    state_ = State::with_peer;
    update_delay();
    if (reply_delay_ns_ != 0) pause_.begin(reply_delay_ns_);
  }

  bool is_pausing() noexcept { return pause_.is_on(); }
  /// `has_arrived` for an end that is waiting, and is not pausing.
  bool poll(std::uint32_t frames_read) noexcept {
    if (state_ != State::with_peer) return false;
    if (has_arrived(frames_read)) return true;
    has_polled_early_ = true;
    return false;
  }
  void stop_pausing() noexcept { pause_.end(); }

  /// Whether the slot holds the frame that follows the first `frames_read` of the ring. Call it after looking at the
  /// ring: the peer writes the slot first, so only then does false mean that the ring's frame is the next.
  [[nodiscard]] bool has_arrived(std::uint32_t frames_read) const noexcept {
    return state_ == State::with_peer && slot_.sequence.load(std::memory_order_acquire) == mark(frames_read, theirs_);
  }
  /// After `has_arrived`. A size that is impossible is given as 0.
  std::size_t read_size() noexcept {
    hint_acquire(&slot_.sequence);
    const std::uint32_t size = slot_.size.load(std::memory_order_relaxed);
    prefetch_to_write(&slot_);
    return size <= largest_frame ? size : 0;
  }
  /// A copy of a frame that fits the slot, so that a reply may be written while the frame is still being read.
  Bytes read(std::size_t size) noexcept {
    copy_ = slot_.bytes;
    return {copy_.data(), size};
  }
  /// After `has_arrived`: this end owns the slot again.
  void take() noexcept {
    state_ = State::owned;
    pause_.end();
  }

 private:
  enum class State : std::uint8_t { owned, reserved, with_peer };

  /// Moves the estimate of a reply's delay up if the last poll came too early, and down if it did not.
  void update_delay() noexcept {
    constexpr std::uint32_t later = 6, sooner = 2, longest = 560;
    reply_delay_ns_ = std::exchange(has_polled_early_, false) ? reply_delay_ns_ + later
                                                              : reply_delay_ns_ - std::min(reply_delay_ns_, sooner);
    // Beside so long a delay, one more crossing does not matter.
    if (reply_delay_ns_ > longest) reply_delay_ns_ = 0;
  }
  /// The value of `Slot::sequence` for a frame from `writer` that follows `place` frames of its ring.
  static std::uint32_t mark(std::uint32_t place, std::uint32_t writer) noexcept { return place << 2U | writer; }

  Slot& slot_;
  std::uint32_t mine_;
  std::uint32_t theirs_;
  std::uint32_t size_ = 0;
  State state_;
  bool has_polled_early_ = false;
  std::uint32_t reply_delay_ns_ = 0;
  Pause pause_;
  std::array<std::byte, Slot::inline_size> copy_{};
};

}  // namespace weft::detail::shm
