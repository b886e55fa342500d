// Describing a network interface from what Linux shows of it in sysfs.
#include "transports/topology/topology.hpp"

#include "engine/settings/values.hpp"

#include <filesystem>
#include <fstream>

namespace weft::detail {
namespace {

namespace fs = std::filesystem;

/// Empty if it cannot be read, as happens with the speed of a link that is down.
std::string first_line(const fs::path& file) {
  std::string line;
  std::ifstream stream(file);
  std::getline(stream, line);
  return line;
}

/// 0 for anything but a count, such as the -1 that stands for an unknown speed.
unsigned count_in(std::string_view text) {
  return CountValue{0, std::numeric_limits<int>::max()}.parse(text).value_or(0);
}

/// The `rate` of the RDMA port behind an interface. It is the only place where Linux shows the number of lanes.
std::string rdma_port_rate(const fs::path& interface) {
  std::error_code error;
  const fs::directory_iterator rdma_device(interface / "device/infiniband", error);
  if (rdma_device == fs::directory_iterator()) return {};
  const unsigned port = count_in(first_line(interface / "dev_port")) + 1;  // RDMA counts ports from one.
  return first_line(rdma_device->path() / "ports" / std::to_string(port) / "rate");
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

}  // namespace

DeviceDescription describe_interface(const std::string& name, const std::string& sysfs) {
  constexpr double megabits_per_gigabit = 1000;
  const fs::path interface = fs::path(sysfs) / "class/net" / name;
  DeviceDescription device;
  device.name = name;
  device.pci_vendor = PciIdValue::parse(first_line(interface / "device/vendor")).value_or(0);
  device.pci_device = PciIdValue::parse(first_line(interface / "device/device")).value_or(0);
  device.link_gbps = count_in(first_line(interface / "speed")) / megabits_per_gigabit;
  add_rate(rdma_port_rate(interface), device);
  return device;
}

}  // namespace weft::detail
