// What an shm lane can do, and at what cost.
#pragma once

#include "engine/settings/config.hpp"
#include "transports/api/capabilities.hpp"

namespace weft::detail::shm {

inline constexpr std::uint32_t this_core = 0, peer_core = 1;

/// Whether each end may call process_vm_readv on the other.
struct PullRights {
  bool here = false;
  bool there = false;
};

Capabilities describe(const Config& config, PullRights pull);

}  // namespace weft::detail::shm
