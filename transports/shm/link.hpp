// The link of an shm lane, with its shared file laid out as rings.
#pragma once

#include "engine/memory/race_hints.hpp"
#include "transports/local/peer_link.hpp"
#include "transports/shm/layout.hpp"

namespace weft::detail::shm {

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
    // Sequentially consistent: it follows the withdrawal, and pairs with the announcement in `PeerMemory::Use`.
    const std::uint64_t id = theirs().entry_in_use.load();
    hint_acquire(&theirs().entry_in_use);
    return id != 0 && (entry == 0 || id == entry) && !has_ended();
  }
};

}  // namespace weft::detail::shm
