// Describing a network interface or an RDMA port from what Linux shows of it in sysfs.
#include "transports/topology/sysfs.hpp"

#include <algorithm>
#include <charconv>

#include "engine/settings/values.hpp"
#include "engine/support/system.hpp"
#include "transports/topology/topology.hpp"

namespace weft::detail {
namespace {

namespace fs = std::filesystem;

/// 0 for anything but a count, such as the -1 that stands for an unknown speed.
unsigned count_in(std::string_view text) {
  return CountValue{0, std::numeric_limits<int>::max()}.parse(text).value_or(0);
}

/// RDMA counts ports from one.
unsigned rdma_port_number(const fs::path& interface) { return count_in(first_line(interface / "dev_port")) + 1; }

std::string port_rate(const fs::path& rdma_device, unsigned port) {
  return first_line(rdma_device / "ports" / std::to_string(port) / "rate");
}

/// The `rate` of the RDMA port behind an interface. It is the only place where Linux shows the number of lanes.
std::string rdma_port_rate(const fs::path& interface) {
  std::error_code error;
  const fs::directory_iterator rdma_device(interface / "device/infiniband", error);
  if (rdma_device == fs::directory_iterator()) return {};
  return port_rate(rdma_device->path(), rdma_port_number(interface));
}

/// `rate` reads like "800 Gb/sec (4X XDR)": the whole link's speed, then the number of its lanes.
void add_rate(std::string_view rate, DeviceDescription& device) {
  const auto bracket = rate.find('(');
  const auto gbps = SpeedValue::parse(rate.substr(0, bracket));
  if (!gbps || bracket == std::string_view::npos) return;
  const auto width = rate.substr(bracket + 1);
  if (const unsigned lanes = count_in(width.substr(0, width.find('X'))); lanes > 0) device.lane_gbps = *gbps / lanes;
  if (device.link_gbps == 0) device.link_gbps = *gbps;
}

DeviceDescription identify(const std::string& name, const fs::path& card) {
  return {name, PciIdValue::parse(first_line(card / "vendor")).value_or(0),
          PciIdValue::parse(first_line(card / "device")).value_or(0)};
}

}  // namespace

std::string first_line(const fs::path& file) {
  const std::string text = read_file(file, 64 * kib).value_or("");
  return text.substr(0, text.find('\n'));
}

std::optional<unsigned> leading_number(std::string_view text) {
  unsigned number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc()) return std::nullopt;
  return number;
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator each(folder, error); each != fs::directory_iterator(); each.increment(error))
    names.push_back(each->path().filename());
  std::ranges::sort(names);
  return names;
}

bool is_pci_address(const fs::path& part) {
  const std::string& name = part.native();
  constexpr std::size_t length = std::string_view("0000:3b:00.0").size();
  return name.size() >= length && name.find_first_not_of("0123456789abcdef:.") == std::string::npos &&
         name[name.size() - 2] == '.' && name[name.size() - 5] == ':';
}

fs::path pci_function_of(const fs::path& device) {
  std::error_code error;
  for (fs::path folder = fs::canonical(device, error); folder.has_relative_path(); folder = folder.parent_path()) {
    if (is_pci_address(folder.filename())) return folder;
  }
  return {};
}

DeviceDescription describe_interface(const std::string& name, const std::string& sysfs) {
  constexpr double megabits_per_gigabit = 1000;
  const fs::path interface = fs::path(sysfs) / "class/net" / name;
  DeviceDescription device = identify(name, interface / "device");
  device.link_gbps = count_in(first_line(interface / "speed")) / megabits_per_gigabit;
  add_rate(rdma_port_rate(interface), device);
  return device;
}

DeviceDescription describe_rdma_port(const std::string& name, unsigned port, const std::string& sysfs) {
  const fs::path rdma_device = fs::path(sysfs) / "class/infiniband" / name;
  const fs::path card = pci_function_of(rdma_device / "device");
  DeviceDescription device = card.empty() ? DeviceDescription{name} : identify(name, card);
  add_rate(port_rate(rdma_device, port), device);
  return device;
}

std::string interface_of_rdma_port(const std::string& name, unsigned port, const std::string& sysfs) {
  const fs::path interfaces = fs::path(sysfs) / "class/infiniband" / name / "device/net";
  // The interfaces of partitions, such as ib0.8001, sort after their parent.
  for (const std::string& interface : names_in(interfaces)) {
    if (rdma_port_number(interfaces / interface) == port) return interface;
  }
  return {};
}

}  // namespace weft::detail
