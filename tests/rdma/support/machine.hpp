// What libibverbs and sysfs say of this machine's RDMA ports, without asking Weft.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace weft::test {

struct RdmaPort {
  std::string device;
  int number = 1;
  ibv_device_attr limits{};
  bool is_roce = false;
  int mtu_bytes = 0;

  /// As in `PathMetrics::rail`.
  [[nodiscard]] std::string name() const { return device + ':' + std::to_string(number); }
  /// The first line of a file in the port's folder in sysfs, or nothing.
  [[nodiscard]] std::optional<std::string> attribute(const std::string& file) const;
  /// The network interface of a RoCE port.
  [[nodiscard]] std::optional<std::string> interface() const { return attribute("gid_attrs/ndevs/0"); }
};

std::vector<RdmaPort> active_ports();

/// How often this machine's ports had no receive posted for a message, if their drivers count that.
std::optional<std::uint64_t> receivers_not_ready();

}  // namespace weft::test
