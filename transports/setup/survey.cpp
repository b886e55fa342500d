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

TransportSurvey survey_cards(const Config& config, const HintTable& hints, verbs::Cards* cards) {
  if (cards == nullptr) return {"verbs", false, {verbs::why_no_cards()}};
  TransportSurvey survey{"verbs", false, {}};
  for (const verbs::PortDescription& port : verbs::list_ports(*cards, config)) {
    survey.is_usable |= port.problem.empty() && verbs::is_allowed(port, config);
    survey.details.push_back(verbs::port_text(port, hints, config));
  }
  return survey;
}

/// "mlx5_0" or "mlx5_0:1". It need not be usable, or allowed: one settings file may serve many purposes.
bool is_rdma_port(const std::string& name) {
  const std::size_t colon = name.find(':');
  const std::string port = colon == std::string::npos ? "" : concat("/ports/", name.substr(colon + 1));
  std::error_code ignored;
  return name.find('/') == std::string::npos && !name.starts_with('.') && colon != 0 && !name.ends_with(':') &&
         std::filesystem::exists(concat("/sys/class/infiniband/", name.substr(0, colon), port), ignored);
}

}  // namespace

std::vector<TransportSurvey> survey_transports(const Config& config, const HintTable& hints, verbs::Cards* cards) {
  using Lines = std::vector<std::string>;
  const Lines left_out{"left out by WEFT_TRANSPORTS"};
  const Lines shm{"memory from Context::allocate is mapped by the peer, and copied once", pull_outlook(config)};
  return {{"shm", config.transports.shm, config.transports.shm ? shm : left_out},
          {"tcp", config.transports.tcp, config.transports.tcp ? rails(config, hints) : left_out},
          config.transports.verbs ? survey_cards(config, hints, cards) : TransportSurvey{"verbs", false, left_out}};
}

void check_against_machine(const Config& config, verbs::Cards* cards) {
  if (!config.transports.shm && !config.transports.tcp && cards == nullptr) {
    make_error(Errc::invalid_setting, "WEFT_TRANSPORTS leaves no lane that can carry messages. Add shm or tcp.",
               config.transports.verbs ? " As for verbs, " + verbs::why_no_cards() : "")
        .raise();
  }
  for (const std::string& name : config.net_devices) {
    if (::if_nametoindex(name.c_str()) != 0 || errno == EMFILE || is_rdma_port(name)) continue;
    make_error(Errc::invalid_setting, "WEFT_NET_DEVICES names \"", name,
               "\", which is no network interface here, and no RDMA port. `weft info` lists them.")
        .raise();
  }
  std::error_code ignored;
  if (!config.shm_directory.empty() && !std::filesystem::is_directory(config.shm_directory, ignored)) {
    make_error(Errc::invalid_setting, "WEFT_SHM_DIRECTORY is \"", config.shm_directory, "\", which is not a folder")
        .raise();
  }
}

}  // namespace weft::detail
