// Asking libibverbs about a device's ports.
#include "transports/verbs/ports.hpp"

#include <arpa/inet.h>
#include <net/if.h>

#include "engine/support/text.hpp"
#include "transports/verbs/library.hpp"

namespace weft::detail::verbs {
namespace {

/// Appends the GIDs of one port that are not empty. Returns 0 or an error number.
int query_gids(ibv_context* device, unsigned port, bool is_ethernet, std::vector<GidEntry>& gids) {
  // The call fails if it is given too little room. This is all that the kernel's 16-bit length allows.
  std::vector<ibv_gid_entry> table(UINT16_MAX / sizeof(ibv_gid_entry));
  const ssize_t count = _ibv_query_gid_table(device, table.data(), table.size(), 0, sizeof(ibv_gid_entry));
  if (count < 0) return static_cast<int>(-count);
  for (const ibv_gid_entry& entry : std::span{table}.first(static_cast<std::size_t>(count))) {
    const auto gid = std::to_array(entry.gid.raw);
    if (entry.port_num != port || gid == Gid{}) continue;
    const Fabric roce = entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? Fabric::roce_v2 : Fabric::roce_v1;
    std::array<char, IF_NAMESIZE> name{};
    const bool has_name = entry.ndev_ifindex != 0 && ::if_indextoname(entry.ndev_ifindex, name.data()) != nullptr;
    gids.push_back({entry.gid_index, gid, is_ethernet ? roce : Fabric::infiniband, has_name ? name.data() : ""});
  }
  return 0;
}

bool is_empty_pkey(std::uint16_t pkey) { return (pkey & ~full_member_bit) == 0; }

/// The table from its start. Each entry is a file to read, so it ends where a whole block's worth is empty.
std::vector<std::uint16_t> query_pkeys(ibv_context* device, std::uint8_t port) {
  constexpr std::size_t block = 32;
  std::vector<std::uint16_t> table;
  __be16 pkey = 0;
  for (std::size_t end = block;
       table.size() < end && ibv_query_pkey(device, port, static_cast<int>(table.size()), &pkey) == 0;) {
    if (!is_empty_pkey(table.emplace_back(ntohs(pkey)))) end = table.size() + block;
  }
  return table;
}

std::string other_transport_text(ibv_transport_type transport) {
  const char* kind = "of another kind";
  if (transport == IBV_TRANSPORT_IWARP) kind = "iWARP";
  if (transport == IBV_TRANSPORT_USNIC || transport == IBV_TRANSPORT_USNIC_UDP) kind = "usNIC";
  return concat("the device is ", kind, ", and verbs needs the RC queue pairs of InfiniBand or RoCE. ",
                "Use tcp, or switch the card to RoCE if it has that mode");
}

std::string unanswered_text(const char* call, int error) {
  return concat(call, " fails (", system_message(error), "). Check the device with `ibv_devinfo` and `dmesg`");
}

PortState state_of(ibv_port_state state) {
  if (state == IBV_PORT_ACTIVE || state == IBV_PORT_ACTIVE_DEFER) return PortState::active;
  return state == IBV_PORT_INIT || state == IBV_PORT_ARMED ? PortState::link_only : PortState::down;
}

/// Returns what rules the port out, if anything does.
std::string query_port(ibv_context* device, PortFacts& facts) {
  if (const auto transport = device->device->transport_type; transport != IBV_TRANSPORT_IB) {
    return other_transport_text(transport);
  }
  ibv_port_attr attributes{};  // NOLINT(bugprone-invalid-enum-default-initialization): the call fills it.
  if (const int error = ibv_query_port(device, facts.number, &attributes))
    return unanswered_text("ibv_query_port", error);
  facts.state = state_of(attributes.state);
  facts.is_ethernet = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
  facts.lid = attributes.lid;
  facts.mtu = static_cast<std::uint8_t>(attributes.active_mtu);
  facts.direct_path = data_direct_path(device);
  if (!facts.is_ethernet) {
    facts.pkeys = query_pkeys(device, facts.number);
    std::erase_if(facts.pkeys, is_empty_pkey);
  }
  const int error = query_gids(device, facts.number, facts.is_ethernet, facts.gids);
  return error != 0 ? unanswered_text("ibv_query_gid_table", error) : "";
}

}  // namespace

std::vector<PortDescription> describe_ports(ibv_context* device, const Config& config) {
  PortFacts blank;
  blank.device = ibv_get_device_name(device->device);
  ibv_device_attr attributes{};
  if (const int error = ibv_query_device(device, &attributes); error != 0) {
    blank.obstacle = unanswered_text("ibv_query_device", error);
    return {describe_port(blank, {}, config)};
  }

  std::vector<Interface> interfaces;
  std::vector<PortDescription> ports;
  for (unsigned number = 1; number <= attributes.phys_port_cnt; ++number) {
    PortFacts facts = blank;
    facts.number = static_cast<std::uint8_t>(number);
    facts.obstacle = query_port(device, facts);
    if (facts.is_ethernet && interfaces.empty()) interfaces = list_interfaces();
    ports.push_back(describe_port(facts, interfaces, config));
  }
  return ports;
}

int find_gid_index(ibv_context* device, const PortDescription& port) {
  int index = -1;
  std::vector<GidEntry> gids;
  query_gids(device, port.number, port.address.fabric != Fabric::infiniband, gids);
  for (const GidEntry& entry : gids) {
    if (entry.gid != port.address.gid || entry.fabric != port.address.fabric) continue;
    // A VLAN has the same link-local GID as its parent.
    if (index < 0 || entry.interface == port.interface) index = static_cast<int>(entry.index);
  }
  return index;
}

int find_own_pkey_index(ibv_context* device, std::uint8_t port) {
  const std::vector<std::uint16_t> table = query_pkeys(device, port);
  const auto full = std::ranges::find_if(table, [](std::uint16_t pkey) { return pkey > full_member_bit; });
  if (full != table.end()) return static_cast<int>(full - table.begin());
  return std::ranges::all_of(table, is_empty_pkey) ? 0 : -1;  // A card that has failed shows no key at all.
}

int find_pkey_index(ibv_context* device, const PortDescription& port, std::uint16_t pkey) {
  if (port.address.fabric != Fabric::infiniband) return 0;
  const std::vector<std::uint16_t> table = query_pkeys(device, port.number);
  const auto found = std::ranges::find(table, pkey);
  return found != table.end() ? static_cast<int>(found - table.begin()) : -1;
}

}  // namespace weft::detail::verbs
