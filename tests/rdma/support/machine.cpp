// Listing ports and reading their counters.
#include "rdma/support/machine.hpp"

#include "simulated_verbs/control.hpp"

#include <chrono>
#include <fstream>
#include <span>
#include <thread>

namespace weft::test {

std::optional<std::string> RdmaPort::attribute(const std::string& file) const {
  std::ifstream stream{"/sys/class/infiniband/" + device + "/ports/" + std::to_string(number) + '/' + file};
  if (std::string line; std::getline(stream, line)) return line;
  return std::nullopt;
}

std::vector<RdmaPort> active_ports() {
  std::vector<RdmaPort> ports;
  int count = 0;
  ibv_device** devices = ibv_get_device_list(&count);
  if (devices == nullptr) return ports;
  for (ibv_device* device : std::span{devices, static_cast<std::size_t>(count)}) {
    ibv_context* context = device->transport_type == IBV_TRANSPORT_IB ? ibv_open_device(device) : nullptr;
    if (context == nullptr) continue;
    RdmaPort port{.device = ibv_get_device_name(device)};
    for (ibv_query_device(context, &port.limits); port.number <= port.limits.phys_port_cnt; ++port.number) {
      ibv_port_attr facts;
      if (ibv_query_port(context, static_cast<std::uint8_t>(port.number), &facts) != 0) continue;
      port.is_roce = facts.link_layer == IBV_LINK_LAYER_ETHERNET;
      port.mtu_bytes = 128 << facts.active_mtu;
      if (facts.state == IBV_PORT_ACTIVE) ports.push_back(port);
    }
    ibv_close_device(context);
  }
  ibv_free_device_list(devices);
  return ports;
}

std::optional<std::uint64_t> receivers_not_ready() {
  if (simulated_verbs::is_present()) return simulated_verbs::usage().receivers_not_ready;
  // The kernel answers from a cache for 10 ms.
  std::this_thread::sleep_for(std::chrono::milliseconds{20});
  std::optional<std::uint64_t> sum;
  for (const RdmaPort& port : active_ports()) {
    // As Soft-RoCE and mlx5 name it.
    for (const std::string name : {"send_rnr_err", "out_of_buffer"}) {
      if (const auto count = port.attribute("hw_counters/" + name)) sum = sum.value_or(0) + std::stoull(*count);
    }
  }
  return sum;
}

}  // namespace weft::test
