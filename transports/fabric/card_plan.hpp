// Which cards suit two buffers. Every card of these fabrics reaches every other, so each end goes by its own distance.
// Nothing here looks at the machine.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "transports/topology/site.hpp"

namespace weft::detail::fabric {

/// One side's cards, as they cross the wire.
struct CardOffer {
  static constexpr std::uint32_t max_cards = 64;

  std::uint32_t count = 1;
  std::uint32_t max_rails = 0;  ///< 0 is `auto`.
  std::uint64_t turn = 0;       ///< Processes that are near to more cards than they use begin at different ones.
  Site home;                    ///< Where its memory is taken to lie, until more is known.
  std::array<Site, max_cards> sites{};
};

/// The ends of a rail, as indices into the two offers.
struct RailEnds {
  std::uint32_t local = 0;
  std::uint32_t remote = 0;
  friend bool operator==(const RailEnds&, const RailEnds&) = default;
};

/// The cards of an offer, the nearest to some memory first.
struct CardRanking {
  CardRanking(const CardOffer& offer, Site memory);

  std::vector<std::uint32_t> order;
  std::size_t usual = 0;  ///< How many it takes by default.
};

struct CardPlan {
  /// The rails for a transfer between two sites. It avoids the cards of the rails that have `failed`, but for those
  /// that a `working` rail clears. Both sides choose alike.
  [[nodiscard]] std::vector<RailEnds> choose(Site here, Site there, std::span<const RailEnds> failed = {},
                                             std::span<const RailEnds> working = {}) const;
  /// Whether memory at these two sites of this side takes the same cards.
  [[nodiscard]] bool are_alike(Site one, Site other) const;

  CardOffer mine;
  CardOffer theirs;
  bool is_connecting_side = false;
};

}  // namespace weft::detail::fabric
