// Looks at the machine on behalf of `weft info` and of a new context.
#include "transports/setup/survey.hpp"

#include <net/if.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>

#include "engine/text.hpp"
#include "transports/net/address.hpp"

namespace weft::detail {
namespace {

std::string pull_outlook(const Config& config) {
  if (config.shm_copy == ShmCopyChoice::ring) return "heap memory goes through the ring (WEFT_SHM_COPY)";
  int from = 0;
  int to = 0;
  const iovec local{&to, sizeof to};
  const iovec remote{&from, sizeof from};
  if (::process_vm_readv(::getpid(), &local, 1, &remote, 1, 0) < 0) {
    return concat("heap memory goes through the ring: process_vm_readv fails (", system_message(errno), ")");
  }
  int scope = 0;
  std::ifstream{"/proc/sys/kernel/yama/ptrace_scope"} >> scope;
  if (scope == 0) return "heap memory goes by process_vm_readv or through the ring, whichever costs less";
  return concat("heap memory may have to go through the ring: kernel.yama.ptrace_scope is ", scope);
}

std::vector<std::string> rails(const Config& config, const HintTable& hints) {
  std::vector<std::string> lines;
  for (const Interface& interface : list_interfaces()) {
    const DeviceDescription device = describe_interface(interface.name);
    if (rank_rails({&device, 1}, config).empty()) continue;
    const std::string address = interface.address.text();
    lines.push_back(concat(interface.name, " ", address.substr(0, address.rfind(':')),
                           device.link_gbps > 0 ? concat(", ", decimal_text(device.link_gbps, 0), " Gb/s") : "", ": ",
                           hints_for(device, hints, config).reason));
  }
  return lines;
}

}  // namespace

std::vector<TransportSurvey> survey_transports(const Config& config, const HintTable& hints) {
  using Lines = std::vector<std::string>;
  const Lines left_out{"left out by WEFT_TRANSPORTS"};
  const Lines not_built{"this version has no such lane"};
  const Lines shm{"memory from Context::allocate is mapped by the peer, and copied once", pull_outlook(config)};
  return {{"shm", config.transports.shm, config.transports.shm ? shm : left_out},
          {"tcp", config.transports.tcp, config.transports.tcp ? rails(config, hints) : left_out},
          {"verbs", false, not_built}};
}

void check_against_machine(const Config& config) {
  if (!config.transports.shm && !config.transports.tcp) {
    make_error(Errc::invalid_setting, "WEFT_TRANSPORTS leaves no lane that can carry messages. Add shm or tcp.")
        .raise();
  }
  for (const std::string& name : config.net_devices) {
    if (::if_nametoindex(name.c_str()) != 0 || errno == EMFILE) continue;
    make_error(Errc::invalid_setting, "WEFT_NET_DEVICES names \"", name,
               "\", which is no network interface here. "
               "`weft info` lists them.")
        .raise();
  }
  std::error_code ignored;
  if (!config.shm_directory.empty() && !std::filesystem::is_directory(config.shm_directory, ignored)) {
    make_error(Errc::invalid_setting, "WEFT_SHM_DIRECTORY is \"", config.shm_directory, "\", which is not a folder")
        .raise();
  }
}

}  // namespace weft::detail
