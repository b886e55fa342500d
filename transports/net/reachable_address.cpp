// Ranks this host's addresses. It reads the routing table, since the host's name often resolves to loopback alone.
#include "transports/net/address.hpp"

#include <algorithm>
#include <fstream>
#include <tuple>

#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

/// Reads a routing table in /proc, which lists routes to one destination by their metric, so the best comes first.
void add_default_routes(const char* path, std::size_t interface_column, std::size_t mask_column,
                        std::vector<std::string>& interfaces) {
  std::ifstream table{path};
  for (std::string line; std::getline(table, line);) {
    const std::vector<std::string> columns = words_in(line);
    if (columns.size() <= std::max(interface_column, mask_column)) continue;
    const bool is_default = columns[mask_column].find_first_not_of('0') == std::string::npos;
    // An IPv6 table ends with a default route through loopback, which rejects everything.
    if (is_default && columns[interface_column] != "lo") interfaces.push_back(columns[interface_column]);
  }
}

}  // namespace

Address reachable_address(const Address& bound, const std::vector<std::string>& preferred_devices) {
  if (!bound.is_wildcard()) return bound;
  std::vector<std::string> best_first = preferred_devices;
  add_default_routes("/proc/net/route", 0, 7, best_first);
  add_default_routes("/proc/net/ipv6_route", 9, 1, best_first);

  std::vector<Interface> interfaces = list_interfaces();
  // An IPv6 wildcard takes both families, and an IPv4 one only its own.
  std::erase_if(interfaces, [&](const Interface& it) { return it.address.is_v6 > bound.is_v6; });
  const auto best = std::ranges::min_element(interfaces, {}, [&](const Interface& it) {
    return std::tuple{std::ranges::find(best_first, it.name), it.address.is_loopback(), it.address.is_v6};
  });
  if (best == interfaces.end()) return bound;
  Address address = best->address;
  address.port = bound.port;
  return address;
}

}  // namespace weft::detail
