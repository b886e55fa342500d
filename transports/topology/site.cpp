// Packing a place into a site, and finding the machine's GPUs in sysfs.
#include "transports/topology/site.hpp"

#include <algorithm>
#include <bit>
#include <charconv>

#include "engine/support/fork.hpp"
#include "engine/support/text.hpp"
#include "transports/topology/sysfs.hpp"

namespace weft::detail {
namespace {

unsigned hexadecimal(std::string_view text) {
  unsigned number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number, 16);
  return number;
}

/// Of "0000:3b:00.0" or "pci0000:3b".
std::uint8_t bus_of(std::string_view name) {
  return static_cast<std::uint8_t>(hexadecimal(name.substr(name.find(':') + 1)));
}

std::uint8_t raised(unsigned number) { return static_cast<std::uint8_t>(number % UINT8_MAX + 1); }

/// That of the node's first processor. A node of memory alone has none.
std::uint8_t socket_of(int node, const std::string& sysfs) {
  const auto cpu = leading_number(first_line(concat(sysfs, "/devices/system/node/node", node, "/cpulist")));
  if (!cpu) return 0;
  const auto package =
      leading_number(first_line(concat(sysfs, "/devices/system/cpu/cpu", *cpu, "/topology/physical_package_id")));
  return package ? raised(*package) : 0;
}

}  // namespace

Closeness closeness(Site one, Site other) noexcept {
  const bool are_nodes_known = one.node != 0 && other.node != 0;
  // The nodes come first, since a virtual machine may show the devices of all nodes under one root complex.
  if (are_nodes_known && one.node != other.node)
    return one.socket != 0 && one.socket == other.socket ? Closeness::socket : Closeness::machine;
  if (one.domain == 0 || one.domain != other.domain || one.root_bus != other.root_bus)
    return are_nodes_known ? Closeness::node : Closeness::unknown;
  if (one.outer_switch == 0 || one.outer_switch != other.outer_switch) return Closeness::root_complex;
  return one.inner_switch == other.inner_switch ? Closeness::pci_switch : Closeness::pci_switches;
}

Site site_of(const Place& place, const std::string& sysfs) {
  Site site;
  if (place.numa_node >= 0) {
    site.node = raised(static_cast<unsigned>(place.numa_node));
    site.socket = socket_of(place.numa_node, sysfs);
  }
  // Below a root complex come a root port, the upstream and the downstream port of each switch, and the device.
  std::vector<std::uint8_t> buses;
  for (const std::filesystem::path& part : std::filesystem::path(place.pci_path)) {
    const std::string_view name = part.native();
    if (is_pci_address(part)) {
      buses.push_back(bus_of(name));
    } else if (name.starts_with("pci") && name.find(':') != std::string_view::npos && site.domain == 0) {
      site.domain = static_cast<std::uint16_t>(hexadecimal(name.substr(3)) % UINT16_MAX + 1);
      site.root_bus = bus_of(name);
    }
  }
  if (buses.size() >= 4) {
    site.outer_switch = buses[1];
    site.inner_switch = buses[buses.size() - 3];
  }
  return site;
}

std::vector<ListedGpu> list_gpus_in(const std::string& sysfs) {
  std::vector<ListedGpu> gpus;
  for (const std::string& name : names_in(sysfs + "/bus/pci/drivers/nvidia")) {
    if (!is_pci_address(name)) continue;
    const Place place = place_of_pci(name, sysfs);
    gpus.push_back({place.pci_path, site_of(place, sysfs)});
    gpus.back().site.gpu = static_cast<std::uint8_t>(std::min<std::size_t>(gpus.size(), Site::unlisted_gpu));
  }
  return gpus;
}

const std::vector<ListedGpu>& gpus_of_machine() {
  return made_once([] { return list_gpus_in("/sys"); });
}

Site site_of_host(const void* memory) {
  static constinit std::array<std::atomic<std::uint64_t>, UINT8_MAX> known{};
  const Place place = place_of_host(memory);
  if (place.numa_node < 0) return {};
  // Relaxed: the value is all there is, and threads that race find the same.
  std::atomic<std::uint64_t>& site = known[static_cast<std::size_t>(place.numa_node) % known.size()];
  if (site.load(std::memory_order_relaxed) == 0)
    site.store(std::bit_cast<std::uint64_t>(site_of(place)), std::memory_order_relaxed);
  return std::bit_cast<Site>(site.load(std::memory_order_relaxed));
}

Site site_of_gpu(const std::string& pci_address) {
  for (const ListedGpu& gpu : gpus_of_machine()) {
    if (gpu.pci_path.ends_with('/' + pci_address)) return gpu.site;
  }
  Site site = site_of(place_of_pci(pci_address));
  site.gpu = Site::unlisted_gpu;
  return site;
}

}  // namespace weft::detail
