// One slot that the two ends hand to and fro, so that an answer goes back in the cache line that brought the question.
// A ring's slot crosses between the cores twice for each frame: to be written, and to be read. The baton crosses once.
//
// Whoever has taken the last frame from it holds it, and may put one small frame there. That frame names its place
// among the frames of the ring.
//
// The other end would take the line away by looking before the answer is in it. So it learns how long answers take, and
// looks no sooner.
#pragma once

#include "engine/memory/race_hints.hpp"
#include "engine/runtime/consumer_backoff.hpp"
#include "engine/support/containers.hpp"
#include "transports/shm/layout.hpp"

namespace weft::detail::shm {

class Baton {
 public:
  /// Side 0 holds it first. Towards a peer that has no baton, `is_in_use` is false and neither side ever does.
  Baton(Slot& slot, unsigned side, bool is_in_use) noexcept
      : slot_(slot), mine_(1 + side), theirs_(2 - side), state_(first_state(side, is_in_use)) {}

  [[nodiscard]] bool has_room(std::size_t size) const noexcept {
    return state_ == State::held && size <= Slot::inline_size;
  }
  /// After `has_room`. `pass` must follow.
  std::byte* reserve(std::size_t size) noexcept {
    state_ = State::reserved;
    size_ = static_cast<std::uint32_t>(size);
    return slot_.bytes.data();
  }
  [[nodiscard]] bool is_reserved() const noexcept { return state_ == State::reserved; }
  /// `written` frames of the ring go before this one.
  void pass(std::uint32_t written) noexcept {
    slot_.size.store(size_, std::memory_order_relaxed);  // Relaxed, here and in `look`: the sequence orders it.
    hint_release(&slot_.sequence);
    // Release: publishes the size and the bytes to the acquire load in `has_come`.
    slot_.sequence.store(mark(written, mine_), std::memory_order_release);
    state_ = State::away;
    learn();
    if (answer_ticks_ != 0) pause_.begin(answer_ticks_);
  }
  /// Whether it has been passed, and not yet been looked for in vain.
  [[nodiscard]] bool is_due_back() const noexcept { return state_ == State::away && !has_looked_early_; }

  bool is_pausing() noexcept { return pause_.is_on(); }
  /// `has_come` for an end that is waiting, and is not pausing.
  bool poll(std::uint32_t read) noexcept {
    if (state_ != State::away) return false;
    if (has_come(read)) return true;
    has_looked_early_ = true;
    return false;
  }
  void stop_pausing() noexcept { pause_.end(); }

  /// Whether it holds the frame that follows the first `read` of the ring. Ask after looking at the ring: only then is
  /// "no" still true when the ring's next frame is taken.
  [[nodiscard]] bool has_come(std::uint32_t read) const noexcept {
    return state_ == State::away && slot_.sequence.load(std::memory_order_acquire) == mark(read, theirs_);
  }
  /// After `has_come`. It is a copy, so that an answer may be written while the frame is still being read. A frame
  /// whose size is impossible is given as an empty one.
  Bytes look() noexcept {
    hint_acquire(&slot_.sequence);
    const std::uint32_t size = slot_.size.load(std::memory_order_relaxed);
    copy_ = slot_.bytes;
    prefetch_to_write(&slot_);
    return {copy_.data(), size <= Slot::inline_size ? size : 0};
  }
  void take() noexcept {
    state_ = State::held;
    pause_.end();
  }

 private:
  enum class State : std::uint8_t { unused, away, held, reserved };

  static State first_state(unsigned side, bool is_in_use) noexcept {
    if (!is_in_use) return State::unused;
    return side == 0 ? State::held : State::away;
  }
  /// From the last answer, now that nobody waits for this end.
  void learn() noexcept {
    constexpr std::uint32_t later = 16, sooner = 6, longest = 1500;
    answer_ticks_ = std::exchange(has_looked_early_, false) ? answer_ticks_ + later
                                                            : answer_ticks_ - std::min(answer_ticks_, sooner);
    if (answer_ticks_ > longest) answer_ticks_ = 0;  // Beside such a wait, one more crossing is little.
  }
  static std::uint32_t mark(std::uint32_t place, std::uint32_t writer) noexcept { return place << 2U | writer; }

  Slot& slot_;
  std::uint32_t mine_;
  std::uint32_t theirs_;
  std::uint32_t size_ = 0;
  State state_;
  bool has_looked_early_ = false;
  std::uint32_t answer_ticks_ = 0;
  Pause pause_;
  std::array<std::byte, Slot::inline_size> copy_{};
};

}  // namespace weft::detail::shm
