// Which pairs of two hosts' RDMA ports may be rails, and which of those suit a transfer. Nothing here looks at the
// machine.
#pragma once

#include "transports/verbs/ports.hpp"

namespace weft::detail::verbs {

/// `ports` are all usable and allowed.
PortOffer offer_of(std::span<const PortDescription> ports, const Config& config,
                   std::span<const ListedGpu> gpus = gpus_of_machine());

/// How one port gets to another, the surest first. Link-local GIDs all look alike, whether a cable joins them or not.
enum class Reach : std::uint8_t { itself, same_subnet, routed, link_local, none };

struct PortPair {
  std::uint8_t local;   ///< An index into this side's offer.
  std::uint8_t remote;  ///< An index into the peer's.
  Reach reach;
  /// Whether the two are each other's counterparts. Other pairs are crossed, and have no route on a rail-only fabric.
  /// No address shows what kind a fabric is, so only trying tells.
  bool is_straight;
};

enum class RailState : std::uint8_t {
  untried,  ///< Or being dialled for the first time.
  up,
  down,        ///< It has been up.
  unanswered,  ///< It has never come up.
};

struct RailRanking {
  /// The numbers of the rails that are up or untried, the best first. Those after the first `used` are spares.
  std::vector<std::uint16_t> order;
  std::size_t used = 0;
  /// If the best is crossed and untried: a straight one, to be dialled too and used meanwhile.
  std::optional<std::uint16_t> stand_in;
};

/// Both sides of a connection make one, and get the same rails under the same numbers.
class RailMap {
 public:
  RailMap(const PortOffer& mine, const PortOffer& theirs, bool is_connecting_side, bool is_same_host);

  /// The straight ones come first.
  [[nodiscard]] std::span<const PortPair> rails() const noexcept { return rails_; }
  /// For a transfer between memory at those two sites. A rail beyond the end of `states` is untried.
  [[nodiscard]] RailRanking rank(Site here, Site there, std::span<const RailState> states = {}) const;

  /// For `explain()`.
  [[nodiscard]] const std::vector<std::string>& remarks() const noexcept { return remarks_; }
  /// If there is no rail: why, and what would mend that.
  [[nodiscard]] const std::string& no_rail() const noexcept { return no_rail_; }

 private:
  std::vector<PortAddress> mine_;
  std::vector<PortAddress> theirs_;
  std::vector<PortPair> rails_;
  std::optional<unsigned> max_rails_;
  bool is_connecting_side_;
  std::vector<std::string> remarks_;
  std::string no_rail_;
};

}  // namespace weft::detail::verbs
