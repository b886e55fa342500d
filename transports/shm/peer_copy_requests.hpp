// The chunks that this end has asked the peer's core to copy, from the request to its completion. See copier.hpp.
#pragma once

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

  [[nodiscard]] bool empty() const noexcept { return chunks_.empty(); }

  /// False if there is no room now.
  bool try_post(Chunk& chunk) {
    if (chunks_.size() == max_remote_copies) return false;
    WEFT_ASSERT(chunk.method == by_pull || chunk.shared != nullptr);
    if (chunk.method != by_pull) control_.send_file(*chunk.shared);
    std::byte* frame = ring_.reserve(Copier::request_size(chunk));
    if (frame == nullptr) return false;
    prefetch_to_write({frame, Copier::request_size(chunk)});
    chunk.lane_state = static_cast<std::uint8_t>(std::countr_one(words_in_use_));
    chunk.lane_mark = ++tickets_;
    words_in_use_ |= 1U << chunk.lane_state;
    chunks_.push_back(&chunk);
    word_of(chunk).store(in_phase(chunk, CopyState::posted),
                         std::memory_order_relaxed);  // Relaxed: the frame's commit publishes it.
    Copier::write_request(frame, chunk, chunk.lane_state, tickets_);
    ring_.commit(Slot::for_the_lane);
    control_.wake_peer(Side::wake_for_frames);
    return true;
  }

  /// A copy that the peer has finished, if there is one.
  Completion poll() noexcept {
    for (Chunk* chunk : chunks_) {
      // Acquire: sees the copy that `Copier::copy_for_peer` published.
      const CopyState word = CopyState::unpack(word_of(*chunk).load(std::memory_order_acquire));
      if (word.phase != CopyState::over) continue;
      hint_acquire(&word_of(*chunk));
      return {release(chunk), word};
    }
    return {};
  }

  /// Takes back the latest request that fits `wanted` and that the peer has not begun.
  Chunk* take_back(auto wanted) noexcept {
    return forget([&](const Chunk& chunk) {
      std::uint64_t expected = in_phase(chunk, CopyState::posted);
      // Acquire-release: either this or the peer's claim in `Copier::copy_for_peer` succeeds, never both.
      return wanted(chunk) && word_of(chunk).load(std::memory_order_relaxed) == expected &&
             word_of(chunk).compare_exchange_strong(expected, 0, std::memory_order_acq_rel);
    });
  }

  /// Stops a copy that the peer has begun. Unless it has been stopped before, its grace period begins.
  void withdraw(const Chunk& chunk) noexcept {
    if (grace_of(chunk)) return;
    std::uint64_t seen = in_phase(chunk, CopyState::copying);
    word_of(chunk).compare_exchange_strong(seen, in_phase(chunk, CopyState::withdrawn));
    grace_of(chunk).emplace();
  }
  void withdraw_all() noexcept {
    for (const Chunk* chunk : chunks_) withdraw(*chunk);
  }
  [[nodiscard]] bool has_withdrawn() noexcept {
    return std::ranges::any_of(chunks_, [&](const Chunk* chunk) { return grace_of(*chunk).has_value(); });
  }
  /// Gives up a withdrawn copy that the peer has not ended, but can no longer go on with.
  Chunk* give_up() noexcept {
    return forget([&](const Chunk& chunk) { return chunk.method != by_pull && end_grace(chunk, false); });
  }
  /// The same for a lane that closes, which gives up pulls too.
  Chunk* give_up_any(bool has_peer_ended) noexcept {
    return forget([&](const Chunk& chunk) { return end_grace(chunk, has_peer_ended); });
  }
  /// A pull that is overdue from now on, and so no longer needs its source. It stays until the peer ends it.
  Chunk* find_overdue_pull() noexcept {
    for (Chunk* chunk : chunks_) {
      if (chunk->method != by_pull || !end_grace(*chunk, false)) continue;
      grace_of(*chunk).reset();
      return chunk;
    }
    return nullptr;
  }

 private:
  /// Forgets the latest request that fits `wanted`.
  Chunk* forget(auto wanted) noexcept {
    const auto found = std::find_if(chunks_.rbegin(), chunks_.rend(), [&](Chunk* chunk) { return wanted(*chunk); });
    return found != chunks_.rend() ? release(*found) : nullptr;
  }
  /// False unless the chunk's grace period has run out.
  bool end_grace(const Chunk& chunk, bool has_peer_ended) noexcept {
    if (!grace_of(chunk) || !(has_peer_ended || grace_of(chunk)->is_over())) return false;
    std::uint64_t seen = in_phase(chunk, CopyState::withdrawn);
    // Sequentially consistent: a pull that has read what the source holds later sees this in `Copier::is_overdue`.
    word_of(chunk).compare_exchange_strong(seen, in_phase(chunk, CopyState::overdue));
    return true;
  }
  std::optional<GracePeriod>& grace_of(const Chunk& chunk) noexcept { return graces_[chunk.lane_state]; }
  static std::uint64_t in_phase(const Chunk& chunk, CopyState::Phase phase) noexcept {
    return CopyState{.phase = phase, .ticket = static_cast<std::uint32_t>(chunk.lane_mark)}.pack();
  }
  std::atomic<std::uint64_t>& word_of(const Chunk& chunk) noexcept {
    return mine_.remote_copies[chunk.lane_state].state;
  }
  Chunk* release(Chunk* chunk) noexcept {
    grace_of(*chunk).reset();
    words_in_use_ &= ~(1U << chunk->lane_state);
    chunks_.erase(std::ranges::find(chunks_, chunk));
    return chunk;
  }

  Side& mine_;
  RingWriter& ring_;
  ControlSocket& control_;
  unsigned words_in_use_ = 0;
  std::uint32_t tickets_ = 0;
  boost::container::static_vector<Chunk*, max_remote_copies> chunks_;  // Oldest first.
  std::array<std::optional<GracePeriod>, max_remote_copies> graces_;
};

}  // namespace weft::detail::shm
