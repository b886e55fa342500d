// Choosing rails.
#include "transports/tcp/rails.hpp"

#include <algorithm>

#include "engine/observe/log.hpp"
#include "engine/support/own_sockets.hpp"

namespace weft::detail::tcp {
namespace {

/// The interface by which the routing table leads to `address`, or nothing. Connecting a UDP socket sends no packet.
std::string interface_routed_to(const Address& address, std::span<const Interface> interfaces) {
  const Fd probe = open_own_socket(address.family(), SOCK_DGRAM);
  sockaddr_storage storage{};
  const socklen_t size = address.to(storage);
  if (!probe || ::connect(probe.get(), reinterpret_cast<sockaddr*>(&storage), size) != 0) return {};
  const Address local = Address::local_of(probe.get());
  return local.is_loopback() ? "" : interface_of(local, interfaces);
}

}  // namespace

std::string interface_of(const Address& local, std::span<const Interface> interfaces) {
  auto found = std::ranges::find_if(interfaces, [&](const Interface& each) { return each.address.same_ip(local); });
  if (found == interfaces.end()) {
    found = std::ranges::find_if(interfaces, [&](const Interface& each) { return each.is_on_subnet(local); });
  }
  return found != interfaces.end() ? found->name : "unknown";
}

RailOffer offer_rails(const Address& bound, const Address& arrival, const Config& config) {
  RailOffer offer;
  offer.paths = static_cast<std::uint16_t>(config.paths.value_or(0));
  offer.max_rails = static_cast<std::uint16_t>(config.max_rails.value_or(0));
  if (!bound.is_wildcard() || arrival.is_loopback()) return offer;
  const std::vector<Interface> interfaces = list_interfaces();
  const std::string taken = interface_of(arrival, interfaces);
  for (const Interface& interface : interfaces) {
    const bool is_reachable = !interface.address.is_loopback() && interface.address.is_v6 <= bound.is_v6;
    if (!is_reachable || interface.name == taken || !config.allows_device(interface.name)) continue;
    if (offer.address_count == RailOffer::max_addresses) break;
    offer.addresses[offer.address_count] = interface.address;
    offer.addresses[offer.address_count++].port = bound.port;
  }
  return offer;
}

RailPlan plan_rails(int socket, const RailOffer& offer, const HintTable& hints, Config config) {
  const Address remote = Address::peer_of(socket);
  const std::vector<Interface> interfaces = list_interfaces();
  narrow_to_peer(config, offer.paths, offer.max_rails);
  RailPlan plan;
  const std::string first = interface_of(Address::local_of(socket), interfaces);
  plan.rails.push_back({first, remote, hints_for(describe_interface(first), hints, config)});
  if (!config.allows_device(first)) {
    plan.remarks.push_back(
        concat("rail ", first, " is not in WEFT_NET_DEVICES, but the address that was given leads over it"));
  }

  std::vector<DeviceDescription> devices;
  std::vector<Address> addresses;
  const std::size_t offered =
      remote.is_loopback() ? 0 : std::min<std::size_t>(offer.address_count, RailOffer::max_addresses);
  const auto is_taken = [&](const std::string& name) {
    return name == first || std::ranges::count(devices, name, &DeviceDescription::name) != 0;
  };
  const auto skip = [&](const Address& address, const auto&... reason) -> const std::string& {
    return plan.remarks.emplace_back(concat("skipped the rail to ", address.text(), ": ", reason...));
  };
  const auto add_rails_from = [&](std::size_t begin) {
    for (const std::size_t rank : rank_rails(std::span{devices}.subspan(begin), config)) {
      const DeviceDescription& device = devices[begin + rank];
      plan.rails.push_back({device.name, addresses[begin + rank], hints_for(device, hints, config)});
    }
  };

  std::vector<Address> beyond_subnets;
  for (const Address& address : std::span{offer.addresses}.first(offered)) {
    if (std::ranges::any_of(interfaces, [&](const Interface& each) { return each.address.same_ip(address); })) {
      log(config, LogLevel::info, remote.text(), ": ", skip(address, "this host has that address too"));
      continue;
    }
    const auto way = std::ranges::find_if(interfaces, [&](const Interface& each) {
      return !is_taken(each.name) && !each.address.is_loopback() && each.is_on_subnet(address) &&
             config.allows_device(each.name);
    });
    (way != interfaces.end() ? addresses : beyond_subnets).push_back(address);
    if (way != interfaces.end()) devices.push_back(describe_interface(way->name));
  }
  add_rails_from(0);

  // Rails through a router rank last, since a default route leads to any address, whether the peer is there or not.
  const std::size_t on_subnets = devices.size();
  for (const Address& address : beyond_subnets) {
    const std::string way = interface_routed_to(address, interfaces);
    if (!way.empty() && !is_taken(way) && config.allows_device(way)) {
      devices.push_back(describe_interface(way));
      addresses.push_back(address);
      continue;
    }
    const std::string& remark =
        way.empty() ? skip(address, "this host has no route to it")
                    : skip(address, "its route leads over ", way,
                           is_taken(way) ? ", which is a rail already" : ", which is not in WEFT_NET_DEVICES");
    log_trouble(config, remote.text(), ": ", remark);
  }
  add_rails_from(on_subnets);
  plan.used = std::min<std::size_t>(plan.rails.size(), rail_limit(config));
  for (const Rail& spare : std::span{plan.rails}.subspan(plan.used)) {
    log(config, LogLevel::info, remote.text(), ": ",
        skip(spare.address, "WEFT_MAX_RAILS allows ", plan.used, ", so ", spare.interface, " is a spare"));
  }
  return plan;
}

}  // namespace weft::detail::tcp
