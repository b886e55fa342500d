// What two fabric lanes send each other: control messages through the `ControlChannel`, and packets over the fabric.
#pragma once

#include "engine/memory/key_view.hpp"
#include "transports/failover/primary_lane.hpp"

namespace weft::detail::fabric {

using failover::ControlChannel;

inline constexpr unsigned most_rails = 16;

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
  borrow,       ///< A `Handle`.
  loan,         ///< A `KeyLoan`, and the reason if the memory is out of reach.
  offer,        ///< The same unasked, ahead of a frame that names the key. The peer uses it at once or returns it.
  give_back,    ///< A `Handle`.
  flush_to_gpu  ///< A `Handle`: what was written through it has to be made visible to kernels.
};

/// Each control message begins with this. One from an earlier epoch means nothing any more.
struct Envelope {
  std::uint64_t rail = 0;
  std::uint64_t epoch = 0;
};

/// Begins an epoch of a rail, or agrees to it. From then on nothing that the peer posted earlier can still land.
struct Greeting {
  RawAddress address;
  std::uint64_t token = 0;  ///< Random. The peer's messages of this epoch begin with it.
  std::uint64_t is_card = 0;
};

struct KeyLoan {
  Handle handle;
  std::uint64_t size = 0;
  std::uint64_t base = 0;
  std::uint64_t key = 0;
  Refusal refusal = Refusal::none;
  Access access = Access::none;
  std::uint8_t is_lent = 0;     ///< If not, frames or staging have to do.
  std::uint8_t is_lasting = 0;  ///< It is a region's own key, which the peer may keep while it does not use it.
  std::uint32_t needs_gpu_flush = 0;
};
static_assert(sizeof(KeyLoan) == 48);

/// Begins each message on the fabric. A packet may follow.
struct MessageHead {
  /// So many packets may be unacknowledged.
  static constexpr std::uint32_t window = 64;

  std::uint64_t token = 0;
  std::uint32_t number = 0;  ///< Of the packet, in this epoch.
  std::uint32_t taken = 0;   ///< The sender has had all packets below this number.
  std::uint32_t wants_answer = 0;
  std::uint32_t has_heard = 0;  ///< The fabric works towards the sender.
};
inline constexpr std::size_t max_message = sizeof(MessageHead) + failover::max_packet;

}  // namespace weft::detail::fabric
