// Asking libibverbs about a device's ports.
#include "transports/verbs/ports.hpp"

#include <infiniband/verbs.h>
#include <net/if.h>

#include "engine/support/text.hpp"

namespace weft::detail::verbs {
namespace {

/// The GIDs of all of a device's ports, from one call.
class GidTable {
 public:
  explicit GidTable(ibv_context* device) {
    // The call fails if it is given too little room. The second size is all that the kernel's 16-bit length allows.
    for (const std::size_t room : {std::size_t{64}, UINT16_MAX / sizeof(ibv_gid_entry)}) {
      entries_.resize(room);
      const ssize_t count = ibv_query_gid_table(device, entries_.data(), room, 0);
      error_ = count < 0 ? static_cast<int>(-count) : 0;
      entries_.resize(count < 0 ? 0 : static_cast<std::size_t>(count));
      if (error_ == 0) break;
    }
  }

  [[nodiscard]] int error() const noexcept { return error_; }

  [[nodiscard]] std::vector<GidEntry> of_port(unsigned number, bool is_ethernet) const {
    std::vector<GidEntry> gids;
    for (const ibv_gid_entry& entry : entries_) {
      const auto gid = std::to_array(entry.gid.raw);
      if (entry.port_num != number || gid == Gid{}) continue;
      const Fabric roce = entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? Fabric::roce_v2 : Fabric::roce_v1;
      std::array<char, IF_NAMESIZE> name{};
      const bool has_name = entry.ndev_ifindex != 0 && ::if_indextoname(entry.ndev_ifindex, name.data()) != nullptr;
      gids.push_back({entry.gid_index, gid, is_ethernet ? roce : Fabric::infiniband, has_name ? name.data() : ""});
    }
    return gids;
  }

 private:
  std::vector<ibv_gid_entry> entries_;
  int error_ = 0;
};

std::string other_transport_text(ibv_transport_type transport) {
  const char* kind = "of another kind, as EFA is";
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
std::string query_port(ibv_context* device, const GidTable& table, PortFacts& facts) {
  if (const auto transport = device->device->transport_type; transport != IBV_TRANSPORT_IB) {
    return other_transport_text(transport);
  }
  ibv_port_attr attributes{};  // NOLINT(bugprone-invalid-enum-default-initialization): the call fills it.
  if (const int error = ibv_query_port(device, facts.number, &attributes); error != 0) {
    return unanswered_text("ibv_query_port", error);
  }
  facts.state = state_of(attributes.state);
  facts.is_ethernet = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
  facts.lid = attributes.lid;
  facts.mtu = static_cast<std::uint8_t>(attributes.active_mtu);
  facts.gids = table.of_port(facts.number, facts.is_ethernet);
  return table.error() != 0 ? unanswered_text("ibv_query_gid_table", table.error()) : "";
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

  const GidTable table(device);
  std::vector<Interface> interfaces;
  std::vector<PortDescription> ports;
  for (unsigned number = 1; number <= attributes.phys_port_cnt; ++number) {
    PortFacts facts = blank;
    facts.number = static_cast<std::uint8_t>(number);
    facts.obstacle = query_port(device, table, facts);
    if (facts.is_ethernet && interfaces.empty()) interfaces = list_interfaces();
    ports.push_back(describe_port(facts, interfaces, config));
  }
  return ports;
}

int find_gid_index(ibv_context* device, const PortDescription& port) {
  int index = -1;
  for (const GidEntry& entry : GidTable(device).of_port(port.number, port.address.fabric != Fabric::infiniband)) {
    if (entry.gid != port.address.gid || entry.fabric != port.address.fabric) continue;
    // A VLAN has the same link-local GID as its parent.
    if (index < 0 || entry.interface == port.interface) index = static_cast<int>(entry.index);
  }
  return index;
}

}  // namespace weft::detail::verbs
