// Pairing this side's RDMA ports with the peer's, and ranking the pairs for a transfer.
#include "transports/verbs/rails.hpp"

#include <algorithm>
#include <bit>
#include <compare>
#include <tuple>

#include "engine/settings/words.hpp"
#include "engine/support/text.hpp"

namespace weft::detail::verbs {
namespace {

bool is_well_formed(const PortAddress& address) {
  return address.fabric <= Fabric::roce_v2 && address.mtu >= 1 && address.mtu <= largest_mtu && address.gid != Gid{} &&
         address.subnet_bits <= 128 && (address.fabric != Fabric::infiniband || address.lid != 0);
}

unsigned shared_bits(const Gid& one, const Gid& other) {
  const auto [mine, theirs] = std::ranges::mismatch(one, other);
  const auto bits = static_cast<unsigned>(mine - one.begin()) * 8;
  return mine == one.end() ? bits : bits + static_cast<unsigned>(std::countl_zero<std::uint8_t>(*mine ^ *theirs));
}

Reach reach_of(const PortAddress& local, const PortAddress& remote) {
  if (local.fabric != remote.fabric || shared_pkey(local, remote) == 0) return Reach::none;
  if (local.gid == remote.gid) return Reach::itself;
  if (local.fabric != Fabric::infiniband) {
    if (kind_of(local.gid) != kind_of(remote.gid)) return Reach::none;
    if (kind_of(local.gid) == GidKind::link_local) return Reach::link_local;
  }
  if (is_on_one_subnet(local, remote)) return Reach::same_subnet;
  return local.fabric == Fabric::roce_v2 ? Reach::routed : Reach::none;
}

/// `theirs` are the peer's ports that are left after `skipped`.
std::string no_rail_text(std::span<const PortAddress> ports, std::span<const std::string> theirs,
                         std::span<const std::string> skipped) {
  if (ports.empty()) return "this side has no usable RDMA port. `weft info` says why";
  if (theirs.empty()) {
    return concat("the peer has no usable RDMA port", skipped.empty() ? "" : concat(" (", joined(skipped), ")"),
                  ". Run `weft info` there, and see that each port is up and has an address of its own");
  }
  std::vector<std::string> mine;
  for (const PortAddress& port : ports) mine.push_back(address_text(port));
  return concat("the peer is on another fabric: it has ", joined(theirs), ", and this side has ", joined(mine),
                ". Two ports need the same InfiniBand subnet and a partition with a full member, or the same RoCE "
                "version and address family, and RoCE v1 "
                "cannot be routed. Choose such ports with WEFT_NET_DEVICES and WEFT_GID_INDEX, or use tcp");
}

/// Some ports of each side.
class PortSet {
 public:
  void add(const PortPair& pair) { bits_ |= bits_of(pair); }
  [[nodiscard]] bool has_either(const PortPair& pair) const { return (bits_ & bits_of(pair)) != 0; }

 private:
  static_assert(2 * PortOffer::max_ports <= 64);
  static std::uint64_t bits_of(const PortPair& pair) {
    return 1ULL << pair.local | 1ULL << (PortOffer::max_ports + pair.remote);
  }

  std::uint64_t bits_ = 0;
};

/// How well a port suits some memory.
struct PortFit {
  unsigned speed;  ///< An estimate, in hundredths of a Gb/s.
  Closeness closeness;
  bool is_foreign;  ///< The memory is a GPU's, and the card is not that GPU's own.
};

std::uint64_t bit_of_gpu(Site site) { return site.gpu >= 1 && site.gpu <= 64 ? 1ULL << (site.gpu - 1) : 0; }

/// `gbps` stands in for a speed that the port does not know.
PortFit fit_of(const PortAddress& port, Site memory, unsigned gbps = 1) {
  // The percentage of a link that is left at each closeness. These are estimates: a processor forwards a card's
  // requests to a GPU so slowly that NCCL stages the data instead, and it allows 6 to 40 GB/s between two sockets.
  constexpr std::array<unsigned, 7> for_gpu{100, 100, 50, 50, 50, 40, 25}, for_host{100, 100, 100, 100, 100, 90, 60};
  const Closeness how = closeness(memory, port.site_for(memory));
  const unsigned share = (memory.gpu != 0 ? for_gpu : for_host).at(static_cast<std::size_t>(how));
  return {share * (port.link_gbps != 0 ? port.link_gbps : gbps), how, (bit_of_gpu(memory) & ~port.owners) != 0};
}

/// Gives each GPU the ports that suit it best. GPUs that are equally near to those take a part each, in their order.
void deal_ports(std::span<PortAddress> ports, std::span<const ListedGpu> gpus) {
  if (ports.empty()) return;
  for (const ListedGpu& gpu : gpus) {
    const auto cost_for = [](const ListedGpu& whom, const PortAddress& port) {
      const PortFit fit = fit_of(port, whom.site);
      return std::pair(~fit.speed, fit.closeness);
    };
    const auto cost = [&](const PortAddress& port) { return cost_for(gpu, port); };
    const PortAddress& first = *std::ranges::min_element(ports, {}, cost);
    std::vector<PortAddress*> best;
    for (PortAddress& port : ports) {
      if (cost(port) == cost(first)) best.push_back(&port);
    }
    std::size_t rivals = 0, turn = 0;
    for (const ListedGpu& other : gpus) {
      if (&other == &gpu) turn = rivals;
      if (cost_for(other, first) == cost(first)) ++rivals;
    }
    const std::size_t begin = turn * best.size() / rivals, end = std::max(begin + 1, (turn + 1) * best.size() / rivals);
    for (std::size_t each = begin; each < end; ++each) best[each]->owners |= bit_of_gpu(gpu.site);
  }
}

std::vector<PortAddress> ports_in(const PortOffer& offer) {
  return {offer.ports.begin(), offer.ports.begin() + std::min<std::size_t>(offer.count, PortOffer::max_ports)};
}

/// Null if it may be an end of a rail.
const char* flaw_of(const PortAddress& port, std::span<const PortAddress> others, bool is_same_host) {
  if (!is_well_formed(port)) return "its description is not valid";
  return !is_same_host && std::ranges::find(others, port.gid, &PortAddress::gid) != others.end()
             ? "this host has that GID too"
             : nullptr;
}

/// Every pair of `local` and `remote` that might talk. A port is straight with its counterpart: the one on its subnet,
/// or else in the same slot under the same name, or else the most alike. Fabrics are cabled by slot, while names shift
/// with the order of the drivers, and positions when a port is missing.
std::vector<PortPair> pair_ports(std::span<const PortAddress> local, std::span<const PortAddress> remote,
                                 bool is_same_host) {
  const auto in_one_slot = [&](const PortPair& pair) { return local[pair.local].site == remote[pair.remote].site; };
  const auto of_one_name = [&](const PortPair& pair) {
    return local[pair.local].name.characters == remote[pair.remote].name.characters;
  };
  const auto is_twin = [&](const PortPair& pair) { return in_one_slot(pair) && of_one_name(pair); };
  const auto unlikeness = [&](const PortPair& pair) {
    return std::tuple(pair.reach, !is_twin(pair),
                      -std::min<int>(local[pair.local].link_gbps, remote[pair.remote].link_gbps), !in_one_slot(pair),
                      !of_one_name(pair), std::abs(pair.local - pair.remote), pair.local, pair.remote);
  };
  std::vector<PortPair> pairs;
  for (std::size_t one = 0; one < local.size(); ++one) {
    if (flaw_of(local[one], remote, is_same_host) != nullptr) continue;
    for (std::size_t other = 0; other < remote.size(); ++other) {
      const Reach reach = reach_of(local[one], remote[other]);
      if (reach != Reach::none && flaw_of(remote[other], local, is_same_host) == nullptr)
        pairs.push_back({static_cast<std::uint8_t>(one), static_cast<std::uint8_t>(other), reach, false});
    }
  }
  std::ranges::sort(pairs, {}, unlikeness);
  PortSet taken;
  std::optional<Reach> reach_of_twins;
  for (PortPair& pair : pairs) {
    if (taken.has_either(pair)) continue;
    taken.add(pair);
    // Between like hosts, ports are left over if each lacks another card. Those two are no counterparts.
    if (is_twin(pair)) reach_of_twins = pair.reach;
    pair.is_straight = in_one_slot(pair) || of_one_name(pair) || reach_of_twins != pair.reach;
  }
  std::ranges::sort(pairs, {},
                    [](const PortPair& pair) { return std::tuple(!pair.is_straight, pair.local, pair.remote); });
  return pairs;
}

/// Less is better, and each field counts only where those above it are equal.
struct RailCost {
  /// It is crossed and untried, and another rail on one of its ports has failed. Or the fabric may be rail-only, and it
  /// is not even between the GPUs' own cards.
  bool is_doubtful;
  bool is_link_local;
  int slowness;
  int foreign_cards;
  int distance;
  bool is_crossed;
  /// Of two GPUs' cards, the connecting side's wins. So both sides agree, and a host's GPUs do not all take one card.
  bool is_foreign_to_connector;
  Reach reach;
  std::uint16_t rail;

  auto operator<=>(const RailCost&) const = default;
};

/// A GPU's transfer keeps to the cards of one GPU, since each other card has its own GPU's traffic to carry.
bool may_join(const PortAddress& port, const PortAddress& first, Site memory) {
  return memory.gpu == 0 ||
         (port.owners == first.owners && fit_of(port, memory).closeness <= fit_of(first, memory).closeness);
}

}  // namespace

bool is_on_one_subnet(const PortAddress& one, const PortAddress& other) {
  return shared_bits(one.gid, other.gid) >= std::max(one.subnet_bits, other.subnet_bits);
}

PortOffer offer_of(std::span<const PortDescription> ports, const Config& config, std::span<const ListedGpu> gpus) {
  PortOffer offer;
  for (const PortDescription& port : ports) offer.ports.at(offer.count++) = port.address;
  deal_ports(std::span{offer.ports}.first(offer.count), gpus);
  offer.paths = static_cast<std::uint16_t>(config.paths.value_or(0));
  offer.max_rails = static_cast<std::uint16_t>(config.max_rails.value_or(0));
  offer.home = site_of_host(nullptr);
  return offer;
}

RailMap::RailMap(const PortOffer& mine, const PortOffer& theirs, bool is_connecting_side, bool is_same_host)
    : mine_(ports_in(mine)),
      theirs_(ports_in(theirs)),
      rails_(is_connecting_side ? pair_ports(mine_, theirs_, is_same_host) : pair_ports(theirs_, mine_, is_same_host)),
      is_connecting_side_(is_connecting_side) {
  if (!is_connecting_side) {
    for (PortPair& pair : rails_) std::swap(pair.local, pair.remote);
  }
  for (const unsigned limit : {mine.max_rails, theirs.max_rails}) {
    if (limit != 0) max_rails_ = std::min(max_rails_.value_or(limit), limit);
  }
  std::vector<std::string> considered;
  for (const PortAddress& port : theirs_) {
    if (const char* flaw = flaw_of(port, mine_, is_same_host)) {
      remarks_.push_back(
          concat("skipped the rail to ", is_well_formed(port) ? address_text(port) : port.name.text(), ": ", flaw));
    } else if (rails_.empty()) {
      considered.push_back(address_text(port));
    }
  }
  if (rails_.empty()) no_rail_ = no_rail_text(mine_, considered, remarks_);
}

RailRanking RailMap::rank(Site here, Site there, std::span<const RailState> states) const {
  const auto state_of = [&](std::size_t rail) { return rail < states.size() ? states[rail] : RailState::untried; };
  PortSet failed;
  bool may_be_rail_only = false;
  for (std::size_t rail = 0; rail < rails_.size(); ++rail) {
    if (state_of(rail) > RailState::up) failed.add(rails_[rail]);
    may_be_rail_only |= state_of(rail) == RailState::unanswered && !rails_[rail].is_straight;
  }
  std::vector<RailCost> costs;
  for (std::size_t rail = 0; rail < rails_.size(); ++rail) {
    if (state_of(rail) > RailState::up) continue;
    const PortPair& pair = rails_[rail];
    const PortAddress &local = mine_[pair.local], &remote = theirs_[pair.remote];
    const unsigned gbps = std::max<unsigned>({local.link_gbps, remote.link_gbps, 1});
    const PortFit near = fit_of(local, here, gbps), far = fit_of(remote, there, gbps);
    const bool is_suspect = failed.has_either(pair) || (may_be_rail_only && (near.is_foreign || far.is_foreign));
    costs.push_back({!pair.is_straight && state_of(rail) == RailState::untried && is_suspect,
                     pair.reach == Reach::link_local, -static_cast<int>(std::min(near.speed, far.speed)),
                     int{near.is_foreign} + int{far.is_foreign},
                     static_cast<int>(near.closeness) + static_cast<int>(far.closeness), !pair.is_straight,
                     (is_connecting_side_ ? near : far).is_foreign, pair.reach, static_cast<std::uint16_t>(rail)});
  }
  std::ranges::sort(costs);

  RailRanking ranking;
  if (costs.empty()) return ranking;
  const RailCost& best = costs.front();
  const PortPair& first = rails_[best.rail];
  // A GPU's own card may have four ports, one for each plane of the fabric.
  const unsigned limit = max_rails_.value_or((bit_of_gpu(here) | bit_of_gpu(there)) != 0 ? 4 : 2);
  constexpr int slowest_part = 4;  // UCX has the same bound.
  std::vector<std::uint16_t> spares;
  PortSet taken;
  for (const RailCost& cost : costs) {
    const PortPair& pair = rails_[cost.rail];
    const bool is_used = ranking.order.size() < limit && !taken.has_either(pair) &&
                         cost.is_doubtful == best.is_doubtful && cost.slowness * slowest_part < best.slowness &&
                         may_join(mine_[pair.local], mine_[first.local], here) &&
                         may_join(theirs_[pair.remote], theirs_[first.remote], there);
    (is_used ? ranking.order : spares).push_back(cost.rail);
    if (is_used) taken.add(pair);
    if (pair.is_straight && !first.is_straight && state_of(best.rail) == RailState::untried && !ranking.stand_in)
      ranking.stand_in = cost.rail;
  }
  ranking.used = ranking.order.size();
  ranking.order.insert(ranking.order.end(), spares.begin(), spares.end());
  return ranking;
}

}  // namespace weft::detail::verbs
