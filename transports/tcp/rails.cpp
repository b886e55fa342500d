// Choosing rails.
#include "transports/tcp/rails.hpp"

#include <algorithm>

#include "engine/support/text.hpp"

namespace weft::detail::tcp {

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
  for (const Address& address : std::span{offer.addresses}.first(offered)) {
    if (std::ranges::any_of(interfaces, [&](const Interface& each) { return each.address.same_ip(address); })) {
      plan.remarks.push_back(concat("skipped the rail to ", address.text(), ": this host has that address too"));
      continue;
    }
    const auto way = std::ranges::find_if(interfaces, [&](const Interface& each) {
      const bool is_taken = each.name == first || std::ranges::count(devices, each.name, &DeviceDescription::name) != 0;
      return !is_taken && !each.address.is_loopback() && each.is_on_subnet(address) && config.allows_device(each.name);
    });
    if (way == interfaces.end()) continue;
    devices.push_back(describe_interface(way->name));
    addresses.push_back(address);
  }
  for (const std::size_t index : rank_rails(devices, config)) {
    plan.rails.push_back({devices[index].name, addresses[index], hints_for(devices[index], hints, config)});
  }
  plan.used = std::min<std::size_t>(plan.rails.size(), rail_limit(config));
  return plan;
}

}  // namespace weft::detail::tcp
