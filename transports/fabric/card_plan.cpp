// Ranking each side's cards by their distance from a buffer, and pairing them.
#include "transports/fabric/card_plan.hpp"

#include <algorithm>
#include <numeric>

namespace weft::detail::fabric {
namespace {

/// After this many rails have failed and none works, it is the fabric or the peer that is down, and not a card.
constexpr std::size_t most_vain_rails = 4;

/// The cards that one end of a transfer may take, in order.
std::vector<std::uint32_t> candidates(const CardOffer& offer, Site memory, std::uint32_t RailEnds::* end,
                                      std::span<const RailEnds> failed, std::span<const RailEnds> working) {
  std::vector<std::uint32_t> cards = CardRanking{offer, memory}.order;
  std::erase_if(cards, [&](std::uint32_t card) {
    return std::ranges::count(failed, card, end) != 0 && std::ranges::count(working, card, end) == 0;
  });
  if (memory.gpu == 0 || cards.empty()) return cards;
  // A GPU keeps to its nearest cards while any is left, since each other has its own GPU's traffic to carry.
  const Closeness best = closeness(memory, offer.sites[cards.front()]);
  std::erase_if(cards, [&](std::uint32_t card) { return closeness(memory, offer.sites[card]) != best; });
  return cards;
}

}  // namespace

CardRanking::CardRanking(const CardOffer& offer, Site memory) : order(offer.count) {
  const auto distance = [&](std::uint32_t card) { return closeness(memory, offer.sites[card]); };
  std::iota(order.begin(), order.end(), 0U);
  std::ranges::sort(order, {}, [&](std::uint32_t card) { return std::pair{distance(card), card}; });
  usual = 1;
  if (offer.sites[order.front()] == Site{}) return;
  const auto nearest = static_cast<std::size_t>(std::ranges::count(order, distance(order.front()), distance));
  // A GPU has up to four cards of its own.
  usual = std::min<std::size_t>(nearest, memory.gpu != 0 ? 4 : 2);
  if (usual == nearest) return;
  const std::size_t first = (memory.gpu != 0 ? memory.gpu - 1U : offer.turn) * usual % nearest;
  std::ranges::rotate(std::span{order}.first(nearest), std::span{order}.subspan(first).begin());
}

std::vector<RailEnds> CardPlan::choose(Site here, Site there, std::span<const RailEnds> failed,
                                       std::span<const RailEnds> working) const {
  std::vector<RailEnds> chosen;
  if (working.empty() && failed.size() >= most_vain_rails) return chosen;
  const CardRanking near{mine, here}, far{theirs, there};
  std::size_t width = mine.max_rails == 0 && theirs.max_rails == 0 ? std::max(near.usual, far.usual) : SIZE_MAX;
  for (const std::size_t limit : {mine.max_rails, theirs.max_rails})
    width = limit != 0 ? std::min(width, limit) : width;

  const auto pair_up = [&](std::span<const std::uint32_t> local, std::span<const std::uint32_t> remote) {
    for (const std::uint32_t outer : is_connecting_side ? local : remote) {
      for (const std::uint32_t inner : is_connecting_side ? remote : local) {
        const RailEnds ends = is_connecting_side ? RailEnds{outer, inner} : RailEnds{inner, outer};
        const auto shares_a_card = [&](RailEnds other) {
          return other.local == ends.local || other.remote == ends.remote;
        };
        if (chosen.size() < width && std::ranges::none_of(chosen, shares_a_card) &&
            std::ranges::count(failed, ends) == 0)
          chosen.push_back(ends);
      }
    }
  };
  pair_up(candidates(mine, here, &RailEnds::local, failed, working),
          candidates(theirs, there, &RailEnds::remote, failed, working));
  // Nothing tells which end of a rail is at fault, so the other may still serve.
  width = 1;
  if (chosen.empty()) pair_up(near.order, far.order);
  return chosen;
}

bool CardPlan::are_alike(Site one, Site other) const {
  if (one == other) return true;
  const CardRanking first{mine, one}, second{mine, other};
  return std::ranges::equal(std::span{first.order}.first(first.usual), std::span{second.order}.first(second.usual));
}

}  // namespace weft::detail::fabric
