// Pairing this side's RDMA ports with the peer's.
#include <algorithm>
#include <bit>
#include <compare>

#include "engine/settings/words.hpp"
#include "engine/support/text.hpp"
#include "transports/verbs/ports.hpp"

namespace weft::detail::verbs {
namespace {

/// How one port gets to another, the surest first. Link-local GIDs all look alike, whether a cable joins them or not.
enum class Reach : std::uint8_t { itself, same_subnet, routed, link_local, none };

bool is_well_formed(const PortAddress& address) {
  constexpr std::uint8_t mtu_4096 = 5;
  return address.fabric <= Fabric::roce_v2 && address.mtu >= 1 && address.mtu <= mtu_4096 && address.gid != Gid{} &&
         address.subnet_bits <= 128 && (address.fabric != Fabric::infiniband || address.lid != 0);
}

unsigned shared_bits(const Gid& one, const Gid& other) {
  const auto [mine, theirs] = std::ranges::mismatch(one, other);
  const auto bits = static_cast<unsigned>(mine - one.begin()) * 8;
  return mine == one.end() ? bits : bits + static_cast<unsigned>(std::countl_zero<std::uint8_t>(*mine ^ *theirs));
}

Reach reach_of(const PortAddress& local, const PortAddress& remote) {
  if (local.fabric != remote.fabric) return Reach::none;
  if (local.gid == remote.gid) return Reach::itself;
  const bool is_on_subnet = shared_bits(local.gid, remote.gid) >= std::max(local.subnet_bits, remote.subnet_bits);
  if (local.fabric != Fabric::infiniband) {
    if (kind_of(local.gid) != kind_of(remote.gid)) return Reach::none;
    if (kind_of(local.gid) == GidKind::link_local) return Reach::link_local;
  }
  if (is_on_subnet) return Reach::same_subnet;
  return local.fabric == Fabric::roce_v2 ? Reach::routed : Reach::none;
}

/// Less is better, and each field counts only where those above it are equal.
struct Candidate {
  Reach reach;
  int distance;
  int slowness;
  // A rail-optimised fabric has a switch for each position in the host. Names keep it when a port is missing.
  bool is_named_otherwise;
  std::size_t positions_apart;
  std::size_t local;
  std::size_t remote;

  auto operator<=>(const Candidate&) const = default;
};

void add_candidates(std::span<const PortDescription> ports, const PortAddress& theirs, std::size_t remote,
                    std::vector<Candidate>& candidates) {
  for (std::size_t local = 0; local < ports.size(); ++local) {
    const PortAddress& mine = ports[local].address;
    const Reach reach = reach_of(mine, theirs);
    if (reach == Reach::none) continue;
    const double own_gbps = ports[local].device.link_gbps;
    const double gbps = theirs.link_gbps != 0 ? std::min<double>(own_gbps, theirs.link_gbps) : own_gbps;
    candidates.push_back({reach, mine.distance + theirs.distance, -static_cast<int>(gbps),
                          mine.name.characters != theirs.name.characters,
                          std::max(local, remote) - std::min(local, remote), local, remote});
  }
}

/// `theirs` are the peer's ports that are left after `skipped`.
std::string no_rail_text(std::span<const PortDescription> ports, std::span<const std::string> theirs,
                         std::span<const std::string> skipped) {
  if (ports.empty()) return "this side has no usable RDMA port. `weft info` says why";
  if (theirs.empty()) {
    return concat("the peer has no usable RDMA port", skipped.empty() ? "" : concat(" (", joined(skipped), ")"),
                  ". Run `weft info` there, and see that each port is up and has an address of its own");
  }
  std::vector<std::string> mine;
  for (const PortDescription& port : ports) mine.push_back(address_text(port.address));
  return concat("the peer is on another fabric: it has ", joined(theirs), ", and this side has ", joined(mine),
                ". Two ports need the same InfiniBand subnet, or the same RoCE version and address family, and RoCE v1 "
                "cannot be routed. Choose such ports with WEFT_NET_DEVICES and WEFT_GID_INDEX, or use tcp");
}

}  // namespace

void measure_distances(std::span<PortDescription> ports, const Place& place, const std::string& sysfs) {
  for (PortDescription& port : ports) {
    port.address.distance = distance_between(place, {port.numa_node, port.pci_path}, sysfs);
  }
}

RailPlan plan_rails(std::span<const PortDescription> ports, const PortOffer& offer, bool is_same_host,
                    const HintTable& hints, Config config) {
  narrow_to_peer(config, offer.paths, offer.max_rails);
  RailPlan plan;
  std::vector<Candidate> candidates;
  std::vector<std::string> considered;
  for (std::size_t remote = 0; remote < std::min<std::size_t>(offer.count, PortOffer::max_ports); ++remote) {
    const PortAddress& theirs = offer.ports[remote];
    const auto has_its_gid = [&](const PortDescription& port) { return port.address.gid == theirs.gid; };
    if (!is_well_formed(theirs)) {
      plan.remarks.push_back(concat("skipped the rail to ", theirs.name.text(), ": its description is not valid"));
    } else if (!is_same_host && std::ranges::any_of(ports, has_its_gid)) {
      plan.remarks.push_back(concat("skipped the rail to ", address_text(theirs), ": this host has that GID too"));
    } else {
      considered.push_back(address_text(theirs));
      add_candidates(ports, theirs, remote, candidates);
    }
  }

  std::ranges::sort(candidates);
  for (const Candidate& candidate : candidates) {
    const auto shares_a_port = [&](const RailChoice& rail) {
      return rail.local == candidate.local || rail.remote == candidate.remote;
    };
    if (std::ranges::any_of(plan.rails, shares_a_port)) continue;
    plan.rails.push_back({candidate.local, candidate.remote, hints_for(ports[candidate.local].device, hints, config)});
  }
  plan.used = std::min<std::size_t>(plan.rails.size(), rail_limit(config));
  if (plan.rails.empty()) plan.no_rail = no_rail_text(ports, considered, plan.remarks);
  return plan;
}

}  // namespace weft::detail::verbs
