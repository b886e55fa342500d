// What two fabric lanes send each other: control messages through the `ControlChannel`, and packets over the fabric.
#pragma once

#include "engine/memory/key_view.hpp"
#include "transports/fabric/card_plan.hpp"
#include "transports/failover/primary_lane.hpp"

namespace weft::detail::fabric {

using failover::ControlChannel;

/// That each side may begin. Together they fill a `RailSet`.
inline constexpr unsigned most_rails = 32;

/// A port's address, in the provider's own form. Zeros follow it.
struct RawAddress {
  std::uint64_t size = 0;
  std::array<char, 128> bytes{};

  [[nodiscard]] bool is_well_formed() const noexcept { return size < bytes.size() && bytes.back() == 0; }
  friend auto operator<=>(const RawAddress&, const RawAddress&) = default;
};

enum class ControlType : std::uint32_t {
  greeting,     ///< A `Greeting`. Without an address, the reason follows.
  roll_call,    ///< Nothing more. It shows whether the peer's worker runs, while the fabric is silent.
  present,      ///< Its answer.
  borrow,       ///< A `KeyWish`.
  loan,         ///< A `KeyLoan`, and the reason if the memory is out of reach.
  offer,        ///< The same unasked, ahead of a frame that names the key. The peer uses it at once or returns it.
  give_back,    ///< A `Handle`.
  marked,       ///< A `MarkedChunk`.
  flush_to_gpu  ///< A `Handle`: what was written through it has to be made visible to kernels.
};

/// Each control message begins with this. One from an earlier epoch means nothing any more.
struct Envelope {
  RailEnds ends;  ///< As its sender sees them.
  std::uint64_t epoch = 0;
};

/// Begins an epoch of a rail, or agrees to it. From then on nothing that the peer posted earlier can still land.
struct Greeting {
  RawAddress address;
  std::uint64_t token = 0;  ///< Random. The peer's messages of this epoch begin with it.
  std::uint32_t is_card = 0;
  std::uint32_t marks = 0;  ///< How many of the peer's may be unheard.
};

struct KeyWish {
  Handle handle;
  Site site;  ///< Where the borrower has taken the memory to lie, when it chose this rail.
};

struct KeyLoan {
  Handle handle;
  Site site{};
  std::uint64_t size = 0;
  std::uint64_t base = 0;
  std::uint64_t key = 0;
  Refusal refusal = Refusal::none;
  Access access = Access::none;
  std::uint8_t is_lent = 0;     ///< If not, frames or staging have to do.
  std::uint8_t is_lasting = 0;  ///< It is a region's own key, which the peer may keep while it does not use it.
  std::uint16_t needs_gpu_flush = 0;
  std::uint16_t is_elsewhere = 0;  ///< It tells only of the site, since another rail may suit that better.
};
static_assert(sizeof(KeyLoan) == 56);

/// The remote CQ data of a write, which has 32 bits on EFA. See marks.hpp.
struct Mark {
  static constexpr std::uint32_t slots = 64, max_pieces = 4, client_mask = 0xff'ffff;

  static Mark from(std::uint32_t data) noexcept {
    return {data & client_mask, data >> 26U, (data >> 24U) % max_pieces + 1};
  }
  [[nodiscard]] std::uint32_t data() const noexcept { return client | (pieces - 1) << 24U | slot << 26U; }

  std::uint32_t client = 0;  ///< The low bits of the target's token, or 0 for no mark.
  std::uint32_t slot = 0;
  std::uint32_t pieces = 1;  ///< How many requests were joined into this write.
  friend bool operator==(const Mark&, const Mark&) = default;
};

/// So many more marks come for a slot. When they have, a chunk with that tally has landed, unless it is 0.
struct MarkedChunk {
  Handle key;
  std::uint32_t tally = 0;
  std::uint16_t slot = 0;
  std::uint16_t pieces = 0;
};

/// Begins each message on the fabric. A packet may follow.
struct MessageHead {
  /// So many packets may be unacknowledged.
  static constexpr std::uint32_t window = 64;

  std::uint64_t token = 0;
  std::uint32_t number = 0;  ///< Of the packet, in this epoch.
  std::uint32_t taken = 0;   ///< The sender has had all packets below this number.
  std::uint16_t marks_heard = 0;
  // Where a provider is quickest with short messages, and keeps their order, a packet goes in pieces.
  std::uint16_t bytes_before = 0;
  std::uint16_t bytes_after = 0;
  std::uint8_t wants_answer = 0;
  std::uint8_t has_heard = 0;  ///< The fabric works towards the sender.
};
static_assert(sizeof(MessageHead) == 24);
inline constexpr std::size_t max_message = sizeof(MessageHead) + failover::max_packet;

}  // namespace weft::detail::fabric
