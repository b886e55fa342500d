// Private networks are made with the `unshare` and `ip` commands.
#include "processes/network.hpp"

#include "processes/party.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>

namespace weft::test {
namespace {

std::string this_namespace() { return std::filesystem::read_symlink("/proc/self/ns/net"); }

std::vector<std::string> ip_command(const std::string& arguments) {
  // An ordinary user's PATH may lack this folder.
  std::vector<std::string> command{std::filesystem::exists("/usr/sbin/ip") ? "/usr/sbin/ip" : "ip"};
  std::istringstream words{arguments};
  for (std::string word; words >> word;) command.push_back(word);
  return command;
}

bool has_carrier(const std::string& interface) {
  ifaddrs* all = nullptr;
  if (::getifaddrs(&all) != 0) return false;
  bool running = false;
  for (const ifaddrs* one = all; one != nullptr; one = one->ifa_next) {
    running |= one->ifa_name == interface && (one->ifa_flags & IFF_RUNNING) != 0;
  }
  ::freeifaddrs(all);
  return running;
}

/// The number in `column`, from 0, of the line that starts with `label` and holds numbers.
std::uint64_t statistic(const char* file, const std::string& label, int column) {
  std::ifstream lines{file};
  for (std::string line; std::getline(lines, line);) {
    std::istringstream fields{line};
    std::string name;
    if (!std::getline(fields >> std::ws, name, ':') || name != label) continue;
    std::int64_t value = 0;
    for (int i = 0; i <= column; ++i) fields >> value;
    if (fields) return static_cast<std::uint64_t>(value);
  }
  throw std::runtime_error(label + " is missing from " + file);
}

}  // namespace

std::vector<std::string> new_network_namespace() {
  if (::geteuid() == 0) return {"unshare", "--net"};
  return {"unshare", "--user", "--map-root-user", "--net"};
}

std::optional<std::string> why_no_private_network() {
  std::vector<std::string> trial = new_network_namespace();
  for (const std::string& word : ip_command("link add one type veth peer name other")) trial.push_back(word);
  const std::optional<std::string> failure = failure_of(trial);
  if (!failure) return std::nullopt;
  return "this needs a network namespace with a veth link, and " + *failure;
}

void set_secret_of_hosts(const char* secret) {
  secret != nullptr ? ::setenv("WEFT_SECRET", secret, 1) : ::unsetenv("WEFT_SECRET");  // NOLINT(concurrency-mt-unsafe)
}

Network::Network(const Channel& parent) {
  if (parent.hear() == this_namespace()) throw std::logic_error("this process shares its parent's network namespace");
  ip("link set lo up");
}

void Network::introduce(const Channel& child) { child.tell(this_namespace()); }

void Network::ip(const std::string& arguments) const {
  if (const auto failure = failure_of(ip_command(arguments))) throw std::runtime_error(arguments + ": " + *failure);
}

void Network::await_carrier(const std::string& interface) const {
  if (!comes_true([&] { return has_carrier(interface); })) throw std::runtime_error(interface + " has no carrier");
}

std::uint64_t Network::bytes_received(const std::string& interface) const {
  return statistic("/proc/self/net/dev", interface, 0);
}

std::uint64_t Network::connections_dialled() const {
  constexpr int active_opens = 4;
  return statistic("/proc/self/net/snmp", "Tcp", active_opens);
}

}  // namespace weft::test
