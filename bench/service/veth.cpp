// The link is made with `ip`, and only once both processes have left the machine's own network.
#include "service/veth.hpp"

#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <stdexcept>
#include <string>

#include "support/child.hpp"
#include "support/socket.hpp"

namespace weft::bench {
namespace {

constexpr const char* no_veth = "no veth link can be made here";

pid_t leave_the_network() {
  checked(unshare(CLONE_NEWNET | CLONE_NEWNS), no_veth);
  // Libraries look for interfaces in sysfs, which shows those of whoever mounted it.
  checked(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), no_veth);
  checked(mount("sysfs", "/sys", "sysfs", 0, nullptr), no_veth);
  return getpid();
}

void ip(const std::string& arguments) {
  const std::string command = "PATH=$PATH:/usr/sbin:/sbin ip " + arguments;
  // NOLINTNEXTLINE(concurrency-mt-unsafe,bugprone-command-processor): there is one thread, and no input in the command.
  if (std::system(command.c_str()) != 0) throw std::runtime_error{std::string{no_veth} + ": ip " + arguments};
}

void bring_up(const Interface& end) {
  ip(std::string{"address add "} + end.host + "/24 dev " + end.name);
  ip(std::string{"link set "} + end.name + " up");
  ip("link set lo up");
}

/// The kernel reports the carrier some time after both ends are up.
void await_carrier(const Interface& end) {
  for (int tries = 0; tries < 5000; ++tries, usleep(1000)) {
    std::string state;
    std::ifstream{std::string{"/sys/class/net/"} + end.name + "/operstate"} >> state;
    if (state == "up") return;
  }
  throw std::runtime_error{std::string{no_veth} + ": it has no carrier"};
}

}  // namespace

void gain_rights_to_namespaces() {
  const uid_t user = geteuid();
  if (user == 0) return;
  checked(unshare(CLONE_NEWUSER), no_veth);
  std::ofstream{"/proc/self/uid_map"} << "0 " + std::to_string(user) + " 1";
}

void join_by_veth() {
  leave_the_network();
  const pid_t far = child::call([] { return leave_the_network(); });
  ip(std::string{"link add name "} + veth_ends[0].name + " type veth peer name " + veth_ends[1].name + " netns " +
     std::to_string(far));
  bring_up(veth_ends[0]);
  child::call([] {
    bring_up(veth_ends[1]);
    await_carrier(veth_ends[1]);
  });
  await_carrier(veth_ends[0]);
}

}  // namespace weft::bench
