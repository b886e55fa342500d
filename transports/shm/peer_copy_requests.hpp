// The chunks that this end has asked the peer's core to copy, from the request to its completion. See copier.hpp.
#pragma once

#include <bit>

#include "engine/memory/race_hints.hpp"
#include "engine/support/assert.hpp"
#include "transports/shm/copier.hpp"
#include "transports/shm/ring.hpp"

namespace weft::detail::shm {

class PeerCopyRequests : Immovable {
 public:
  struct Completion {
    Chunk* chunk = nullptr;
    CopyState word;
  };

  PeerCopyRequests(Side& mine, RingWriter& ring, ControlSocket& control) noexcept
      : mine_(mine), ring_(ring), control_(control) {}

  [[nodiscard]] bool empty() const noexcept { return in_use_ == 0; }

  /// False if there is no room now.
  bool try_post(Chunk& chunk) {
    const auto index = static_cast<std::size_t>(std::countr_one(in_use_));
    if (index >= max_remote_copies) return false;
    WEFT_ASSERT(chunks_[index] == nullptr);
    WEFT_ASSERT(chunk.method == by_pull || chunk.shared != nullptr);
    if (chunk.method != by_pull) control_.send_file(*chunk.shared);
    std::byte* frame = ring_.reserve(Copier::request_size(chunk));
    if (frame == nullptr) return false;
    prefetch_to_write({frame, Copier::request_size(chunk)});
    in_use_ |= 1U << index;
    chunks_[index] = &chunk;
    chunk.lane_mark = ++tickets_;
    // Relaxed: the frame's commit publishes it.
    mine_.remote_copies[index].state.store(posted(chunk), std::memory_order_relaxed);
    Copier::write_request(frame, chunk, index, tickets_);
    ring_.commit(Slot::for_the_lane);
    control_.wake_peer(Side::wake_for_frames);
    return true;
  }

  /// A copy that the peer has finished, if there is one.
  Completion poll() noexcept {
    for (unsigned left = in_use_; left != 0; left &= left - 1) {
      const auto index = static_cast<std::size_t>(std::countr_zero(left));
      // Acquire: sees the copy that the release store in `Copier::copy_for_peer` published.
      const CopyState word = CopyState::unpack(mine_.remote_copies[index].state.load(std::memory_order_acquire));
      if (word.phase != CopyState::over) continue;
      hint_acquire(&mine_.remote_copies[index].state);
      return {release(index), word};
    }
    return {};
  }

  /// Takes back the latest request that fits `wanted` and that the peer has not begun.
  template <class Wanted>
  Chunk* take_back(Wanted wanted) noexcept {
    for (unsigned left = in_use_; left != 0;) {
      std::size_t latest = max_remote_copies;
      for (unsigned rest = left; rest != 0; rest &= rest - 1) {
        const auto index = static_cast<std::size_t>(std::countr_zero(rest));
        if (latest == max_remote_copies || chunks_[index]->lane_mark > chunks_[latest]->lane_mark) latest = index;
      }
      left &= ~(1U << latest);
      std::atomic<std::uint64_t>& word = mine_.remote_copies[latest].state;
      std::uint64_t expected = posted(*chunks_[latest]);
      // Acquire-release: either this or the peer's claim in `Copier::copy_for_peer` succeeds, never both.
      if (wanted(*chunks_[latest]) && word.load(std::memory_order_relaxed) == expected &&
          word.compare_exchange_strong(expected, 0, std::memory_order_acq_rel)) {
        return release(latest);
      }
    }
    return nullptr;
  }

  /// Forgets a request that fits `wanted`, whatever the peer is doing with it. For a lane that is closing.
  template <class Wanted>
  Chunk* forget(Wanted wanted) noexcept {
    for (std::size_t index = 0; index < max_remote_copies; ++index) {
      if (chunks_[index] != nullptr && wanted(*chunks_[index])) return release(index);
    }
    return nullptr;
  }

 private:
  static std::uint64_t posted(const Chunk& chunk) noexcept {
    return CopyState{.phase = CopyState::posted, .ticket = static_cast<std::uint32_t>(chunk.lane_mark)}.pack();
  }
  Chunk* release(std::size_t index) noexcept {
    WEFT_ASSERT(chunks_[index] != nullptr);
    in_use_ &= ~(1U << index);
    return std::exchange(chunks_[index], nullptr);
  }

  Side& mine_;
  RingWriter& ring_;
  ControlSocket& control_;
  unsigned in_use_ = 0;
  std::uint32_t tickets_ = 0;
  std::array<Chunk*, max_remote_copies> chunks_{};
};

}  // namespace weft::detail::shm
