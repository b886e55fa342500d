// Describing a port: which of its GIDs to use, what stands in its way, and the words for both.
#include "transports/verbs/ports.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <map>
#include <tuple>

#include "engine/settings/words.hpp"
#include "engine/support/text.hpp"

namespace weft::detail::verbs {
namespace {

constexpr unsigned ipv4_offset_bits = 96;
constexpr unsigned prefix_bits = 64;

bool is_named(const std::string& name, const Config& config) {
  return std::ranges::find(config.net_devices, name) != config.net_devices.end();
}

Address ip_of(const Gid& gid) {
  sockaddr_in6 address{};
  address.sin6_family = AF_INET6;
  std::ranges::copy(gid, address.sin6_addr.s6_addr);
  return Address::from(reinterpret_cast<const sockaddr*>(&address));
}

/// Null for a link-local GID, and for one of another network namespace: a shared card's table shows them all.
const Interface* owner_of(const Gid& gid, std::span<const Interface> interfaces) {
  const Address ip = ip_of(gid);
  const auto found = std::ranges::find_if(interfaces, [&](const Interface& each) { return each.address.same_ip(ip); });
  return found != interfaces.end() ? &*found : nullptr;
}

/// Null if there is none.
const GidEntry* choose_gid(std::span<const GidEntry> gids, std::span<const Interface> interfaces,
                           const Config& config) {
  // Naming an interface picks among the VLANs of one port.
  const auto rank = [&](const GidEntry& entry) {
    return std::tuple(!is_named(entry.interface, config), entry.fabric == Fabric::roce_v1,
                      owner_of(entry.gid, interfaces) == nullptr,
                      entry.fabric == Fabric::infiniband ? GidKind{} : kind_of(entry.gid), entry.index);
  };
  const auto chosen = config.gid_index ? std::ranges::find(gids, *config.gid_index, &GidEntry::index)
                                       : std::ranges::min_element(gids, {}, rank);
  return chosen != gids.end() ? &*chosen : nullptr;
}

unsigned subnet_bits_of(const GidEntry& entry, std::span<const Interface> interfaces) {
  if (entry.fabric == Fabric::infiniband) return prefix_bits;
  const bool is_ipv4 = kind_of(entry.gid) == GidKind::ipv4;
  const Interface* owner = owner_of(entry.gid, interfaces);
  if (owner == nullptr) return is_ipv4 ? ipv4_offset_bits + 32 : prefix_bits;
  unsigned bits = is_ipv4 ? ipv4_offset_bits : 0;
  for (const std::uint8_t byte : owner->mask.ip) bits += static_cast<unsigned>(std::popcount(byte));
  return bits;
}

std::string fabric_text(Fabric fabric) {
  if (fabric == Fabric::infiniband) return "InfiniBand";
  return fabric == Fabric::roce_v1 ? "RoCE v1" : "RoCE v2";
}

std::string gid_text(const Gid& gid) {
  const Address ip = ip_of(gid);
  std::array<char, INET6_ADDRSTRLEN> text{};
  ::inet_ntop(ip.family(), ip.ip.data(), text.data(), text.size());
  return text.data();
}

/// "192.0.2.1/24".
std::string gid_and_subnet_text(const PortAddress& address) {
  const unsigned offset = kind_of(address.gid) == GidKind::ipv4 ? ipv4_offset_bits : 0;
  return concat(gid_text(address.gid), "/", std::clamp<unsigned>(address.subnet_bits, offset, 128) - offset);
}

bool is_full_member(std::uint16_t pkey) { return (pkey & full_member_bit) != 0; }

/// ", P_Key 0x8001 0x7fff", or nothing for the default alone.
std::string pkeys_text(const PortAddress& address) {
  if (address.pkeys == PortAddress{}.pkeys) return "";
  std::string text = ", P_Key";
  for (const std::uint16_t pkey : address.pkeys) {
    std::array<char, sizeof " 0xffff"> digits{};
    if (pkey != 0) std::snprintf(digits.data(), digits.size(), " 0x%04x", pkey);
    text += digits.data();
  }
  return text;
}

std::string address_advice(const std::string& interface) {
  return concat("Give ", interface.empty() ? "its network interface" : interface, " an IP address");
}

std::string empty_entry_text(unsigned index, std::span<const GidEntry> gids) {
  constexpr std::size_t most_shown = 8;
  std::vector<std::string> entries;
  for (const GidEntry& entry : gids.first(std::min(gids.size(), most_shown))) {
    entries.push_back(concat(entry.index, " (", fabric_text(entry.fabric), ", ", gid_text(entry.gid), ")"));
  }
  return concat("WEFT_GID_INDEX is ", index,
                ", and that entry of the port's GID table is empty. Set it to auto, or to one of ", joined(entries));
}

std::string problem_of(const PortFacts& facts, const PortDescription& port, const Config& config) {
  if (is_efa(port)) {
    return "AWS's EFA has no RC queue pairs, which verbs needs. The `fabric` lane drives it, through libfabric";
  }
  if (!facts.obstacle.empty()) return facts.obstacle;
  if (facts.is_ethernet && facts.state != PortState::active) {
    return concat("the port is down. Check its cable, and bring its interface up",
                  port.interface.empty() ? "" : concat(" with `ip link set ", port.interface, " up`"));
  }
  if (facts.state == PortState::down)
    return "the port is down. Check its cable and its switch; `ibstat` shows the link";
  if (!facts.is_ethernet && (facts.state != PortState::active || facts.lid == 0)) {
    return "the port has a link, but waits for a subnet manager. Start one on the fabric, such as opensm";
  }
  if (facts.pkeys.empty()) return "the port is in no partition. Add it to one in the subnet manager";
  if (facts.gids.empty()) {
    return concat("the port has no usable GID. ", facts.is_ethernet
                                                      ? address_advice(port.interface)
                                                      : "Give it a GUID, which a virtual function may lack");
  }
  return port.address.gid == Gid{} ? empty_entry_text(*config.gid_index, facts.gids) : "";
}

/// A name that is too long loses its middle, since devices and ports differ at the end.
decltype(PortAddress::name) wire_name(std::string name) {
  constexpr std::size_t room = sizeof(PortAddress::name);
  if (name.size() > room) name.replace(room / 2, name.size() - room + 1, "~");
  return {name};
}

std::string gid_kind_text(const PortAddress& address) {
  if (address.fabric == Fabric::infiniband) return concat("LID ", address.lid, pkeys_text(address));
  const GidKind kind = kind_of(address.gid);
  if (kind == GidKind::link_local) return "link-local";
  return kind == GidKind::ipv4 ? "IPv4" : "IPv6";
}

void add_link_text(const PortDescription& port, std::vector<std::string>& parts) {
  const PortAddress& address = port.address;
  const bool has_gid = address.gid != Gid{};
  parts.push_back(has_gid || address.fabric == Fabric::infiniband ? fabric_text(address.fabric) : "Ethernet");
  if (port.device.link_gbps > 0) parts.push_back(speed_text(port));
  parts.push_back(concat("MTU ", 128U << address.mtu));
  if (has_gid) {
    // An interface that is down shows no mask.
    const std::string gid = port.problem.empty() ? gid_and_subnet_text(address) : gid_text(address.gid);
    parts.push_back(concat("GID ", port.gid_index, " is ", gid, " (", gid_kind_text(address), ")"));
  }
}

void add_place_text(const PortDescription& port, std::vector<std::string>& parts) {
  if (port.device.pci_vendor != 0) {
    std::array<char, sizeof "15b3:1025"> identity{};
    std::snprintf(identity.data(), identity.size(), "%04x:%04x", port.device.pci_vendor, port.device.pci_device);
    parts.push_back(concat("PCI ", identity.data(), " at ", port.pci_path.substr(port.pci_path.rfind('/') + 1)));
  } else {
    parts.emplace_back("no PCI identity");
  }
  if (!port.direct_path.empty())
    parts.push_back("Data Direct at " + port.direct_path.substr(port.direct_path.rfind('/') + 1));
  parts.push_back(port.numa_node < 0 ? "NUMA node unknown" : concat("NUMA node ", port.numa_node));
}

}  // namespace

GidKind kind_of(const Gid& gid) {
  if (ip_of(gid).is_v6 == 0) return GidKind::ipv4;
  return gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80 ? GidKind::link_local : GidKind::ipv6;
}

std::uint16_t shared_pkey(const PortAddress& local, const PortAddress& remote) {
  std::uint16_t best = 0;
  std::tuple<bool, std::size_t, unsigned> least{};
  for (std::size_t here = 0; here < local.pkeys.size(); ++here) {
    for (std::size_t there = 0; there < remote.pkeys.size(); ++there) {
      const std::uint16_t mine = local.pkeys[here], theirs = remote.pkeys[there];
      const unsigned partition = mine & ~unsigned{full_member_bit};
      // Two limited members do not hear each other.
      if (partition == 0 || (mine | full_member_bit) != (theirs | full_member_bit) || !is_full_member(mine | theirs))
        continue;
      const std::tuple rank{mine != theirs, here + there, partition};
      if (best != 0 && rank >= least) continue;
      best = mine;
      least = rank;
    }
  }
  return best;
}

std::string PortDescription::name() const { return concat(device.name, ":", number); }

PortDescription describe_port(const PortFacts& facts, std::span<const Interface> interfaces, const Config& config,
                              const std::string& sysfs) {
  PortDescription port;
  port.device = describe_rdma_port(facts.device, facts.number, sysfs);
  port.number = facts.number;
  PortAddress& address = port.address;
  address.name = wire_name(port.name());
  address.lid = facts.lid;
  address.fabric = facts.is_ethernet ? Fabric::roce_v2 : Fabric::infiniband;
  address.mtu = facts.mtu;
  std::vector<std::uint16_t> pkeys;
  std::ranges::copy_if(facts.pkeys, std::back_inserter(pkeys), is_full_member);
  std::ranges::remove_copy_if(facts.pkeys, std::back_inserter(pkeys), is_full_member);
  pkeys.resize(address.pkeys.size());
  std::ranges::copy(pkeys, address.pkeys.begin());
  address.link_gbps = static_cast<std::uint16_t>(std::min<double>(std::ceil(port.device.link_gbps), UINT16_MAX));
  if (const GidEntry* entry = choose_gid(facts.gids, interfaces, config)) {
    address.gid = entry->gid;
    address.fabric = entry->fabric;
    address.subnet_bits = static_cast<std::uint8_t>(subnet_bits_of(*entry, interfaces));
    port.gid_index = entry->index;
    port.interface = entry->interface;
  } else if (!facts.gids.empty()) {
    port.interface = facts.gids.front().interface;  // So that its problem is heard by one who named the interface.
  }
  if (port.interface.empty()) port.interface = interface_of_rdma_port(facts.device, facts.number, sysfs);
  Place place = place_of_rdma_device(facts.device, port.interface, sysfs);
  address.site = address.gpu_site = site_of(place, sysfs);
  if (!facts.direct_path.empty()) {
    const Place direct = place_of_pci(facts.direct_path.substr(facts.direct_path.rfind('/') + 1), sysfs);
    port.direct_path = direct.pci_path;
    if (!direct.pci_path.empty()) address.gpu_site = site_of(direct, sysfs);
  }
  port.numa_node = place.numa_node;
  port.pci_path = std::move(place.pci_path);
  port.problem = problem_of(facts, port, config);
  return port;
}

bool is_allowed(const PortDescription& port, const Config& config) {
  return config.net_devices.empty() || is_named(port.device.name, config) || is_named(port.name(), config) ||
         is_named(port.interface, config);
}

std::string speed_text(const PortDescription& port) {
  const double gbps = port.device.link_gbps;
  return concat(decimal_text(gbps, gbps == std::floor(gbps) ? 0 : 1), " Gb/s");
}

bool is_efa(const PortDescription& port) {
  constexpr std::uint16_t amazon = 0x1d0f;
  return port.device.pci_vendor == amazon;
}

std::string problems_text(std::span<const PortDescription> ports) {
  std::map<std::string, std::vector<std::string>> names;
  for (const PortDescription& port : ports) names[port.problem].push_back(port.name());
  std::string text;
  for (const auto& [problem, with_it] : names) {
    text += concat(text.empty() ? "" : "; ",
                   with_it.size() > 4 ? concat(with_it[0], " and ", with_it.size() - 1, " more") : joined(with_it),
                   ": ", problem);
  }
  return text;
}

std::vector<PortDescription> usable_ports(std::span<const PortDescription> ports, const Config& config) {
  std::vector<PortDescription> usable, faulty;
  for (const PortDescription& port : ports) {
    if (is_allowed(port, config)) (port.problem.empty() ? usable : faulty).push_back(port);
  }
  if (usable.empty())
    Error{Errc::unreachable, faulty.empty() ? "WEFT_NET_DEVICES names no RDMA port" : problems_text(faulty)}.raise();
  usable.resize(std::min(usable.size(), PortOffer::max_ports));
  return usable;
}

std::string address_text(const PortAddress& address) {
  return concat(address.name.text(), " (", fabric_text(address.fabric), ", ", gid_and_subnet_text(address),
                pkeys_text(address), ")");
}

std::string port_text(const PortDescription& port, const HintTable& hints, const Config& config) {
  const bool is_usable = port.problem.empty();
  std::vector<std::string> parts{concat(port.name(), port.interface.empty() ? "" : " on ", port.interface),
                                 is_usable ? "active" : "unusable"};
  if (!is_allowed(port, config)) parts.emplace_back("left out by WEFT_NET_DEVICES");
  // A port that could not be asked, or that Weft cannot drive, has no MTU.
  if (port.address.mtu != 0) add_link_text(port, parts);
  add_place_text(port, parts);
  std::string text =
      concat(joined(parts), ": ", is_usable ? hints_for(port.device, hints, config).reason : port.problem);
  if (is_usable && port.address.fabric != Fabric::infiniband && kind_of(port.address.gid) == GidKind::link_local) {
    text += concat(". A link-local GID reaches only link-local GIDs on the same Ethernet segment. ",
                   config.gid_index ? "Choose another with WEFT_GID_INDEX" : address_advice(port.interface),
                   " to reach others");
  }
  return text;
}

}  // namespace weft::detail::verbs
