// Places and distances, from the PCI tree and the NUMA table in sysfs.
#include "transports/topology/place.hpp"

#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <optional>

#include "engine/settings/values.hpp"
#include "engine/settings/words.hpp"
#include "engine/support/text.hpp"
#include "transports/topology/sysfs.hpp"

namespace weft::detail {
namespace {

namespace fs = std::filesystem;

constexpr unsigned same_root_complex = 9;
constexpr unsigned same_node = 10;
constexpr unsigned other_node = 20;
constexpr CountValue node_number{0, std::numeric_limits<std::int16_t>::max()};

Place place_of_device(const fs::path& device, const fs::path& sysfs) {
  const fs::path function = pci_function_of(device);
  if (function.empty()) return {};
  std::error_code error;
  const auto node = node_number.parse(first_line(function / "numa_node"));
  return {node ? static_cast<int>(*node) : -1, function.lexically_relative(fs::canonical(sysfs / "devices", error))};
}

/// Nothing if the two share no root complex.
std::optional<unsigned> pci_distance(const fs::path& from, const fs::path& to) {
  const auto [up, down] = std::ranges::mismatch(from, to);
  if (up == from.begin()) return std::nullopt;
  const fs::path shared = *std::prev(up);
  if (shared.native().starts_with("pci") && shared.native().find(':') != std::string::npos) return same_root_complex;
  if (!is_pci_address(shared)) return std::nullopt;
  const auto hops = static_cast<unsigned>(std::distance(up, from.end()) + std::distance(down, to.end()));
  return std::min(hops, same_root_complex - 1);
}

/// A row of the distance table has a column for each node that is online, and their numbers may have gaps: "0-1,8".
std::optional<unsigned> column_of(unsigned node, std::string_view online) {
  unsigned column = 0;
  for (const std::string& range : split_list(online)) {
    const std::size_t dash = range.find('-');
    const auto first = node_number.parse(range.substr(0, dash));
    const auto last = dash == std::string::npos ? first : node_number.parse(range.substr(dash + 1));
    if (!first || !last || node < *first) break;
    if (node <= *last) return column + node - *first;
    column += *last - *first + 1;
  }
  return std::nullopt;
}

unsigned distance_to_other_node(int from, int to, const fs::path& sysfs) {
  const fs::path nodes = sysfs / "devices/system/node";
  const auto column = column_of(static_cast<unsigned>(to), first_line(nodes / "online"));
  const auto row = split_list(first_line(nodes / concat("node", from) / "distance"));
  if (!column || *column >= row.size()) return other_node;
  return CountValue{same_node, std::numeric_limits<std::uint8_t>::max()}.parse(row[*column]).value_or(other_node);
}

}  // namespace

Place place_of_host(const void* memory) {
  // Given no nodes to move to, move_pages only reports. get_mempolicy would fault the page in.
  int status = -1;
  if (memory != nullptr && ::syscall(SYS_move_pages, 0L, 1UL, &memory, nullptr, &status, 0L) == 0 && status >= 0) {
    return {status, {}};
  }
  unsigned node = 0;
  return {::getcpu(nullptr, &node) == 0 ? static_cast<int>(node) : -1, {}};
}

Place place_of_pci(const std::string& address, const std::string& sysfs) {
  // NVIDIA's libraries write capitals, and some of them a domain of eight digits.
  std::string name = folded(address);
  while (name.starts_with('0') && is_pci_address(name.substr(1))) name.erase(0, 1);
  return is_pci_address(name) ? place_of_device(fs::path(sysfs) / "bus/pci/devices" / name, sysfs) : Place{};
}

Place place_of_rdma_device(const std::string& name, const std::string& interface, const std::string& sysfs) {
  const fs::path classes = fs::path(sysfs) / "class";
  Place place = place_of_device(classes / "infiniband" / name / "device", sysfs);
  if (!place.pci_path.empty() || interface.empty()) return place;
  return place_of_device(classes / "net" / interface / "device", sysfs);
}

std::uint8_t distance_between(const Place& from, const Place& to, const std::string& sysfs) {
  const bool are_nodes_known = from.numa_node >= 0 && to.numa_node >= 0;
  // The nodes come first, since a virtual machine may show the devices of all nodes under one root complex.
  const unsigned distance =
      are_nodes_known && from.numa_node != to.numa_node
          ? distance_to_other_node(from.numa_node, to.numa_node, sysfs)
          : pci_distance(from.pci_path, to.pci_path).value_or(are_nodes_known ? same_node : other_node);
  return static_cast<std::uint8_t>(distance);
}

}  // namespace weft::detail
