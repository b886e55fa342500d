// What `weft info` says of the RDMA ports: each one's line, each kind of memory's choice, and what is misconfigured.
#pragma once

#include "transports/api/transport.hpp"
#include "transports/verbs/ports.hpp"

namespace weft::detail::verbs {

struct HostFacts {
  std::optional<std::uint64_t> locked_memory_limit;
  std::string sysfs = "/sys";
  std::string proc = "/proc";
};

TransportSurvey survey_ports(std::span<const PortDescription> ports, const HintTable& hints, const Config& config,
                             const HostFacts& host);

}  // namespace weft::detail::verbs
