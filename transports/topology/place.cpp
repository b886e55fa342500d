// Places, from the PCI tree in sysfs.
#include "transports/topology/place.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <limits>

#include "engine/settings/values.hpp"
#include "engine/settings/words.hpp"
#include "engine/support/text.hpp"
#include "transports/topology/sysfs.hpp"

namespace weft::detail {
namespace {

namespace fs = std::filesystem;

constexpr CountValue node_number{0, std::numeric_limits<std::int16_t>::max()};

Place place_of_device(const fs::path& device, const fs::path& sysfs) {
  const fs::path function = pci_function_of(device);
  if (function.empty()) return {};
  std::error_code error;
  const auto node = node_number.parse(first_line(function / "numa_node"));
  return {node ? static_cast<int>(*node) : -1, function.lexically_relative(fs::canonical(sysfs / "devices", error))};
}

}  // namespace

Place place_of_host(const void* memory) {
  // Given no nodes to move to, move_pages only reports. get_mempolicy would fault the page in.
  int status = -1;
  if (memory != nullptr && ::syscall(SYS_move_pages, 0L, 1UL, &memory, nullptr, &status, 0L) == 0 && status >= 0) {
    return {status, {}};
  }
  unsigned node = 0;
  return {::syscall(SYS_getcpu, nullptr, &node, nullptr) == 0 ? static_cast<int>(node) : -1, {}};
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

}  // namespace weft::detail
