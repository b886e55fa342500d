// The shared memory between the two ends of an shm lane. It starts zeroed, and its pages come when first touched.
#pragma once

#include "engine/memory/race_hints.hpp"
#include "transports/local/peer_link.hpp"
#include "transports/shm/grace_period.hpp"

namespace weft::detail::shm {

inline constexpr std::uint32_t slot_count = 2048;
inline constexpr std::size_t data_size = 512 * kib;
inline constexpr std::size_t max_frame = 72 * kib;
inline constexpr std::size_t max_remote_copies = 16;

/// One frame. Its flag, its size and, if it is small, all of its bytes share a cache line.
struct alignas(cache_line) Slot {
  static constexpr std::size_t inline_size = 56;
  static constexpr std::uint32_t for_the_lane = 1U << 31U;  ///< In `size`: the frame is not the sink's.

  std::atomic<std::uint32_t> sequence;  ///< Frame n is there when this is n + 1.
  std::atomic<std::uint32_t> size;
  std::array<std::byte, inline_size> bytes;
};
static_assert(sizeof(Slot) == cache_line);

/// One direction's frames. Those too large for their slot lie in `data`, back to back on cache lines.
struct Ring {
  /// How far the reader has come. The writer looks only when it believes the ring to be full.
  alignas(2 * cache_line) std::atomic<std::uint32_t> slots_read;
  std::atomic<std::uint64_t> data_read;
  alignas(2 * cache_line) std::array<Slot, slot_count> slots;
  std::array<std::byte, data_size> data;
};

/// What one end tells the other. Groups that change at different times keep off each other's pair of cache lines.
struct Side {
  enum WakeFor : std::uint32_t {
    wake_for_frames = 1,    ///< A frame has been written for this end.
    wake_for_progress = 2,  ///< The other end has freed room in the ring, or finished a remote copy.
  };

  /// `WakeFor` bits, set while this end does not poll. The other end clears them when it rings the doorbell.
  alignas(2 * cache_line) std::atomic<std::uint32_t> armed;
  std::atomic<std::uint8_t> is_hurried;
  std::atomic<std::uint8_t> is_closed;  // Not a bool, since the peer can put any value there.
  /// The guarded entry of the other end's key table that this end is writing through.
  alignas(2 * cache_line) std::atomic<std::uint64_t> entry_in_use;
  Slot ping_pong_slot;  ///< See ping_pong_slot.hpp. Both ends use side 0's.

  struct alignas(cache_line) RemoteCopy {
    std::atomic<std::uint64_t> state;
  };
  /// The copies that this end has asked the other to make.
  alignas(2 * cache_line) std::array<RemoteCopy, max_remote_copies> remote_copies;
};

struct Layout {
  std::array<Side, 2> sides;
  std::array<Ring, 2> rings;  ///< Each is written by the side with its index.
};

/// Shared by a lane and by its context's key table, which may need to watch the peer for longer than the lane lives.
class RingLink final : public local::PeerLink, public DirectPeer {
 public:
  explicit RingLink(local::PeerLink link) noexcept : local::PeerLink(std::move(link)) {}

  [[nodiscard]] Side& mine() const noexcept { return shared<Layout>().sides[side()]; }
  [[nodiscard]] Side& theirs() const noexcept { return shared<Layout>().sides[1 - side()]; }
  [[nodiscard]] Slot& ping_pong_slot() const noexcept { return shared<Layout>().sides[0].ping_pong_slot; }
  [[nodiscard]] Ring& outgoing() const noexcept { return shared<Layout>().rings[side()]; }
  [[nodiscard]] Ring& incoming() const noexcept { return shared<Layout>().rings[1 - side()]; }

  [[nodiscard]] bool is_using(std::uint64_t entry) const noexcept override {
    // Sequentially consistent: it follows the withdrawal, and pairs with the announcement in
    // `PeerMemory::Announcement`.
    const std::uint64_t id = theirs().entry_in_use.load();
    hint_acquire(&theirs().entry_in_use);
    if (id == 0 || (entry != 0 && id != entry) || has_ended()) return false;
    if (std::exchange(awaited_entry_, id) != id) grace_ = {};
    return !grace_.is_over();
  }

 private:
  // The key table's lock guards these.
  mutable std::uint64_t awaited_entry_ = 0;
  mutable GracePeriod grace_;
};

}  // namespace weft::detail::shm
