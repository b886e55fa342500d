// The events and protocols that the seeds have to reach. A test fails if one of them is rare.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

namespace weft::simulation {

// clang-format off
inline constexpr auto milestone_names = std::to_array<std::string_view>({
    // Lanes.
    "no room for a frame", "no room for a chunk", "a frame held back", "a frame taken inside its receive",
    "a short frame sent in one call", "a short frame taken in one call",
    "a chunk overtook another", "a lane overtook another", "a chunk lost with its path", "a chunk abandoned",
    "a chunk released early", "a chunk refused", "a route unusable", "a copy inside its call", "an atomic by the card",
    "an atomic in doubt", "a copy through the cached mapping", "a counted chunk unusable",
    // The two forms of each operation.
    "an immediate send", "a queued send", "an immediate receive", "a queued receive", "an immediate put", "a queued put",
    "an immediate read", "a queued read", "an immediate atomic", "a queued atomic",
    // Faults.
    "a worker stalled", "a worker killed", "a worker destroyed", "a network cut", "failed by a lost peer",
    "told of a peer that is down", "closed gracefully", "a close cut short", "timed out",
    // Protocols, as the metrics name them.
    "eager", "rendezvous direct", "rendezvous read", "rendezvous fragments", "put", "read", "atomic",
    // Messages.
    "a synchronous send", "an unexpected message", "matched by a mask", "matched from any source", "truncated",
    "a probe found a message", "a claim received", "a claim discarded", "a receive cancelled",
    "a cancelled receive had been written to", "a send withdrawn", "a withdrawal unanswered", "refused by a close",
    "out of message credit", "out of byte credit", "an active message", "a large active message",
    "posted from a handler",
    // Memory.
    "a list behind two keys", "a counter signal", "a note", "a signal behind other data", "a counter awaited",
    "a flush", "a flush reported a dropped put", "a transfer cancelled", "revoked", "revoked half-way",
    "a put after one that failed", "a note ahead of other data", "a bare note refused", "a signal in doubt",
    "a signal beside its data",
    // The memory checker's own.
    "a node killed", "a reconnect under a move", "a key refused", "a key withdrawn under a move",
    "revoked while a peer stood still", "a put over an aborted one", "an aborted put answered for",
    "a block seen half written", "a peer stopped in mid-put",
});
// clang-format on

/// How many seeds have reached each milestone.
using Coverage = std::array<std::uint64_t, milestone_names.size()>;

struct Milestone {
  /// A name that is not in the list does not compile.
  consteval Milestone(const char* name) : index(find(name)) { static_cast<void>(milestone_names.at(index)); }

  /// Past the end if there is none of that name.
  static constexpr std::size_t find(std::string_view name) {
    return static_cast<std::size_t>(std::ranges::find(milestone_names, name) - milestone_names.begin());
  }

  std::size_t index;
};

inline constexpr Milestone first_of_checker{"a node killed"};

}  // namespace weft::simulation
