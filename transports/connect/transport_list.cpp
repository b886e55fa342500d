// Opening a context's transports, and checking the settings against the machine.
#include "transports/connect/transport_list.hpp"

#include <net/if.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "engine/support/assert.hpp"
#include "engine/support/text.hpp"
#include "transports/connect/registry.hpp"
#include "transports/net/address.hpp"

namespace weft::detail {
namespace {

/// Every connection begins over tcp, whichever lane it ends up on. Empty if that can be done.
std::vector<std::string> why_no_handshake() {
  if (!Fd{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)} && !Fd{::socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0)}) {
    return {concat("no tcp socket can be made (", system_message(errno), "), and every connection begins with one"),
            "fix: let the sandbox allow AF_INET, or raise the limit on open files with `ulimit -n`"};
  }
  if (!list_interfaces().empty()) return {};
  return {"no network interface is up with an address, and every connection begins over one",
          "fix: `ip link set lo up` for peers on this host, or give the container a network"};
}

TransportSurvey survey_of(const Transport& transport, const Config& config, const HintTable& hints) {
  const std::string_view name = transport.traits.name;
  if (!config.transports.has(name)) {
    return {false,
            {concat("left out by WEFT_TRANSPORTS", transport.carries_frames() ? "" : ", so GPU memory is staged"),
             concat("fix: add ", name, " to WEFT_TRANSPORTS, or unset that")}};
  }
  if (transport.carries_frames() && transport.why_unavailable().empty()) {
    if (std::vector<std::string> why = why_no_handshake(); !why.empty()) return {false, std::move(why)};
  }
  return transport.survey(config, hints);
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
         (std::filesystem::exists(concat("/sys/class/infiniband/", name.substr(0, colon), port), ignored) ||
          std::filesystem::exists("/sys/class/cxi/" + name, ignored));
}

}  // namespace

TransportList::TransportList() {
  for (const TransportFactory make : registered_transports()) {
    transports_.push_back(make());
    WEFT_ASSERT(transports_.back()->traits.name.size() <= Transport::Traits::longest_name);
  }
}

std::vector<std::string> TransportList::names() const {
  std::vector<std::string> all;
  all.reserve(transports_.size());
  for (const auto& transport : transports_) all.emplace_back(transport->traits.name);
  return all;
}

std::vector<WorkerTransport> TransportList::open_worker(EventLoop& loop) const {
  std::vector<WorkerTransport> all;
  all.reserve(transports_.size());
  for (const auto& transport : transports_) all.push_back({transport.get(), transport->open_worker(loop)});
  return all;
}

std::vector<TransportSurvey> TransportList::survey(const Config& config, const HintTable& hints) const {
  std::vector<TransportSurvey> all;
  all.reserve(transports_.size());
  for (const auto& transport : transports_) all.push_back(survey_of(*transport, config, hints));
  return all;
}

void TransportList::require_frame_transport(const Config& config) const {
  std::string others;
  std::string reasons;
  for (const auto& transport : transports_) {
    if (!transport->carries_frames()) continue;
    const std::string_view name = transport->traits.name;
    const std::string why_not = transport->why_unavailable();
    if (!config.transports.has(name)) {
      if (why_not.empty()) others += concat(others.empty() ? "" : " or ", name);
    } else if (why_not.empty()) {
      return;
    } else {
      reasons += concat(" As for ", name, ", ", why_not);
    }
  }
  make_error(Errc::invalid_setting, with_source(config, "WEFT_TRANSPORTS"),
             " leaves no lane that can carry messages. Add ", others, ".", reasons)
      .raise();
}

void TransportList::open(const Config& config) {
  for (const auto& transport : transports_) {
    if (config.transports.has(transport->traits.name)) transport->open(config);
  }
  require_frame_transport(config);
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
