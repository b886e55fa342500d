// Making faults with the kernel's own means.
#include "rdma/support/rig.hpp"

#include "processes/child.hpp"
#include "rdma/support/machine.hpp"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <set>
#include <sstream>
#include <stdexcept>
#include <thread>
#include <utility>

namespace weft::test {
namespace {

constexpr const char* all_packets = "protocol all u32 match u32 0 0";
constexpr const char* roce_packets = "protocol ip u32 match ip protocol 17 0xff match ip dport 4791 0xffff";

std::string this_guest() {
  const char* number = std::getenv("GUEST");  // NOLINT(concurrency-mt-unsafe): nothing here sets a variable.
  return number != nullptr ? number : "";
}

void run_in_rig(const std::string& command) {
  if (!is_in_rig()) throw std::runtime_error("links are changed only in the guests of tools/soft-roce");
  std::istringstream words{command};
  if (const auto failure = failure_of({std::istream_iterator<std::string>{words}, {}})) {
    throw std::runtime_error(command + ": " + *failure);
  }
}

/// A port is active a moment after its link is back.
void await_port(int rail) {
  const auto is_it = [&](const RdmaPort& port) { return port.name() == rig_rail_name(rail); };
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{30};
  while (std::ranges::none_of(active_ports(), is_it)) {
    if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error(rig_rail_name(rail) + " is not back");
    std::this_thread::sleep_for(std::chrono::milliseconds{20});
  }
}

std::set<std::pair<Fault, int>>& present_faults() {
  static std::set<std::pair<Fault, int>> faults;
  return faults;
}

}  // namespace

bool is_in_rig() {
  std::string maker;
  std::ifstream{"/sys/class/dmi/id/sys_vendor"} >> maker;
  return (this_guest() == "1" || this_guest() == "2") && maker == "QEMU";
}

std::string other_guest(int rail) {
  return std::string{rail == 0 ? "192.0.2." : "198.51.100."} + (this_guest() == "1" ? '2' : '1');
}

void set_fault(Fault fault, int rail, bool is_on) {
  if (present_faults().contains({fault, rail}) == is_on) return;
  const std::string link = "eth" + std::to_string(rail);
  const std::string change = is_on ? "add" : "delete";
  switch (fault) {
    case Fault::link_down:
      run_in_rig("ip link set " + link + (is_on ? " down" : " up"));
      break;
    case Fault::choked:
      run_in_rig("tc qdisc " + change + " dev " + link + " root" +
                 (is_on ? " tbf rate 8kbit burst 64k limit 16m" : ""));
      break;
    case Fault::silent:
    case Fault::deaf:
      run_in_rig("tc qdisc " + change + " dev " + link + " ingress");
      if (is_on) {
        run_in_rig("tc filter add dev " + link + " ingress " + (fault == Fault::deaf ? roce_packets : all_packets) +
                   " action drop");
      }
      break;
  }
  if (is_on) {
    present_faults().insert({fault, rail});
    return;
  }
  present_faults().erase({fault, rail});
  if (fault == Fault::link_down) await_port(rail);
}

void mend_all_faults() {
  while (!present_faults().empty()) {
    const auto [fault, rail] = *present_faults().begin();
    set_fault(fault, rail, false);
  }
}

std::uint64_t traffic_on(int rail) {
  std::uint64_t sum = 0;
  for (const char* count : {"rx_bytes", "tx_bytes"}) {
    std::uint64_t bytes = 0;
    std::ifstream{"/sys/class/net/eth" + std::to_string(rail) + "/statistics/" + count} >> bytes;
    sum += bytes;
  }
  return sum;
}

}  // namespace weft::test
