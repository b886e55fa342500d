// Looks at the machine on behalf of `weft info` and of a new context.
#include "transports/connect/survey.hpp"

#include <weft/result.hpp>

#include <net/if.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "engine/support/text.hpp"
#include "transports/net/address.hpp"
#include "transports/shm/link.hpp"
#include "transports/topology/sysfs.hpp"

namespace weft::detail {
namespace {

using SurveyLines = std::vector<std::string>;

TransportSurvey left_out(const char* name) {
  return {
      name, false, {"left out by WEFT_TRANSPORTS", concat("fix: add ", name, " to WEFT_TRANSPORTS, or unset that")}};
}

/// Every connection begins over tcp, whichever lane it ends up on. Empty if that can be done.
SurveyLines why_no_handshake() {
  if (!Fd{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)} && !Fd{::socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0)}) {
    return {concat("no tcp socket can be made (", system_message(errno), "), and every connection begins with one"),
            "fix: let the sandbox allow AF_INET, or raise the limit on open files with `ulimit -n`"};
  }
  if (!list_interfaces().empty()) return {};
  return {"no network interface is up with an address, and every connection begins over one",
          "fix: `ip link set lo up` for peers on this host, or give the container a network"};
}

SurveyLines pull_outlook(const Config& config) {
  if (config.shm_copy == ShmCopyChoice::ring) return {"heap memory goes through the ring (WEFT_SHM_COPY)"};
  int from = 0;
  int to = 0;
  const iovec local{&to, sizeof to};
  const iovec remote{&from, sizeof from};
  if (::process_vm_readv(::getpid(), &local, 1, &remote, 1, 0) < 0) {
    return {concat("heap memory goes through the ring: process_vm_readv fails (", system_message(errno), ")"),
            "fix: allow that call in the seccomp profile, or use memory from Context::allocate"};
  }
  const std::string scope = first_line("/proc/sys/kernel/yama/ptrace_scope");
  if (scope.empty() || scope == "0")
    return {"heap memory goes by process_vm_readv or through the ring, whichever costs less"};
  return {concat("heap memory may have to go through the ring: kernel.yama.ptrace_scope is ", scope),
          "fix: `sysctl kernel.yama.ptrace_scope=0`, or use memory from Context::allocate"};
}

/// Makes what a connection would, and drops it again.
TransportSurvey survey_shm(const Config& config) {
  if (SurveyLines why = why_no_handshake(); !why.empty()) return {"shm", false, std::move(why)};
  const Result<void> memory = attempt([] {
    const Fd file = make_memory_file("weft-survey", sizeof(shm::Layout));
    Mapping::of_file(file.get(), Mapping::Rights::read_write);
  });
  if (!memory) {
    return {"shm",
            false,
            {memory.message(), "fix: let the sandbox allow memfd_create, and raise `ulimit -f`, `-n` and `-v`"}};
  }
  const Result<void> door = attempt([&] {
    const local::UnixListener trial{{concat("weft-survey-", random_value<std::uint64_t>()), config.shm_directory}};
  });
  if (!door) {
    return {
        "shm",
        false,
        {door.message(), config.shm_directory.empty()
                             ? "fix: let the sandbox allow AF_UNIX sockets"
                             : "fix: set WEFT_SHM_DIRECTORY to a short path that this user may write to, or unset it"}};
  }
  TransportSurvey survey{
      "shm",
      true,
      {concat("reaches this user's processes on this host that share the network namespace",
              config.shm_directory.empty() ? ", or a folder in WEFT_SHM_DIRECTORY" : " or " + config.shm_directory),
       "memory from Context::allocate is mapped by the peer, and copied once"}};
  for (std::string& line : pull_outlook(config)) survey.details.push_back(std::move(line));
  return survey;
}

TransportSurvey survey_tcp(const Config& config, const HintTable& hints) {
  if (SurveyLines why = why_no_handshake(); !why.empty()) return {"tcp", false, std::move(why)};
  TransportSurvey survey{"tcp", true, {}};
  bool reaches_other_hosts = false;
  for (const Interface& interface : list_interfaces()) {
    reaches_other_hosts |= !interface.address.is_loopback();
    const DeviceDescription device = describe_interface(interface.name);
    const std::string address = interface.address.text();
    const bool is_rail = !rank_rails({&device, 1}, config).empty();
    survey.details.push_back(
        concat(interface.name, " ", address.substr(0, address.rfind(':')),
               device.link_gbps > 0 ? concat(", ", decimal_text(device.link_gbps, 0), " Gb/s") : "", ": ",
               is_rail ? hints_for(device, hints, config).reason : "left out by WEFT_NET_DEVICES"));
  }
  if (!reaches_other_hosts) survey.details.emplace_back("only loopback is up, so no other host can be reached");
  return survey;
}

/// Names the first link that is missing between a card and libibverbs, if the kernel shows a card.
SurveyLines why_cards_are_hidden() {
  std::error_code ignored;
  std::string names;
  for (std::filesystem::directory_iterator card{"/sys/class/infiniband", ignored}, end; card != end;
       card.increment(ignored))
    names += concat(names.empty() ? "" : ", ", card->path().filename().string());
  if (names.empty()) return {};
  const std::string seen = concat("the kernel has ", names, ", but ");
  if (!std::filesystem::exists("/sys/class/infiniband_verbs", ignored))
    return {seen + "offers it to no program", "fix: `modprobe ib_uverbs`"};
  if (!std::filesystem::exists("/dev/infiniband", ignored))
    return {seen + "/dev/infiniband is missing", "fix: start the container with `--device /dev/infiniband`"};
  return {seen + "libibverbs has no driver for it", "fix: install the package ibverbs-providers"};
}

TransportSurvey survey_cards(const Config& config, const HintTable& hints, verbs::CardRegistry* cards) {
  if (!verbs::is_built_in()) {
    return {
        "verbs",
        false,
        {"Weft was built without libibverbs", "fix: install libibverbs-dev, and build again with WEFT_USE_VERBS on"}};
  }
  if (cards == nullptr) {
    if (SurveyLines why = why_cards_are_hidden(); !why.empty()) return {"verbs", false, std::move(why)};
    return {
        "verbs",
        false,
        {"there is no RDMA device: /sys/class/infiniband lists none",
         "fix: load the card's kernel driver, such as mlx5_ib, and install ibverbs-providers. A container also needs "
         "/dev/infiniband",
         "fix: to try it without a card, `rdma link add rxe0 type rxe netdev eth0` makes one in software"}};
  }
  if (SurveyLines why = why_no_handshake(); !why.empty()) return {"verbs", false, std::move(why)};
  TransportSurvey survey{"verbs", false, {}};
  bool has_sound_port = false;
  for (const verbs::PortDescription& port : verbs::list_ports(*cards, config)) {
    has_sound_port |= port.problem.empty();
    survey.is_usable |= port.problem.empty() && verbs::is_allowed(port, config);
    survey.details.push_back(verbs::port_text(port, hints, config));
  }
  if (!survey.is_usable) {
    survey.details.emplace_back(has_sound_port
                                    ? "fix: name an active port in WEFT_NET_DEVICES, or unset that"
                                    : "fix: mend one port as its line says. `ibv_devinfo` shows their state");
  } else if (rlimit limit{}; ::getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    survey.details.push_back(concat("without CAP_IPC_LOCK only ", size_text(limit.rlim_cur),
                                    " can be locked, and memory beyond that is copied"));
    survey.details.emplace_back("fix: `ulimit -l unlimited`, or `--ulimit memlock=-1` for a container");
  }
  return survey;
}

std::string with_source(const Config& config, const std::string& name) {
  return concat(name, " (from ", std::ranges::find(config.listing, name, &SettingInfo::name)->source, ")");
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

std::vector<TransportSurvey> survey_transports(const Config& config, const HintTable& hints,
                                               verbs::CardRegistry* cards) {
  return {config.transports.shm ? survey_shm(config) : left_out("shm"),
          config.transports.tcp ? survey_tcp(config, hints) : left_out("tcp"),
          config.transports.verbs ? survey_cards(config, hints, cards) : left_out("verbs")};
}

void check_against_machine(const Config& config, verbs::CardRegistry* cards) {
  if (!config.transports.shm && !config.transports.tcp && cards == nullptr) {
    make_error(Errc::invalid_setting, with_source(config, "WEFT_TRANSPORTS"),
               " leaves no lane that can carry messages. Add shm or tcp.",
               config.transports.verbs ? " As for verbs, " + verbs::why_no_cards() : "")
        .raise();
  }
  for (const std::string& name : config.net_devices) {
    if (::if_nametoindex(name.c_str()) != 0 || errno == EMFILE || is_rdma_port(name)) continue;
    make_error(Errc::invalid_setting, with_source(config, "WEFT_NET_DEVICES"), " names \"", name,
               "\", which is no network interface here, and no RDMA port. `weft info` lists them.")
        .raise();
  }
  std::error_code ignored;
  if (!config.shm_directory.empty() && !std::filesystem::is_directory(config.shm_directory, ignored)) {
    make_error(Errc::invalid_setting, with_source(config, "WEFT_SHM_DIRECTORY"), " is \"", config.shm_directory,
               "\", which is not a folder")
        .raise();
  }
}

}  // namespace weft::detail
