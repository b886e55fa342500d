// The lane between two processes on one host.
#pragma once

#include "transports/api/environment.hpp"
#include "transports/api/lane.hpp"
#include "transports/shm/link.hpp"

namespace weft::detail::shm {

inline constexpr std::uint32_t this_core = 0, peer_core = 1;

/// Whether each end may call process_vm_readv on the other.
struct PullRights {
  bool here = false;
  bool there = false;
};

/// What the lane can do, and at what cost.
Capabilities describe(const Config& config, PullRights pull, bool is_peer_trusted);
std::unique_ptr<Lane> make_lane(const Environment& environment, std::shared_ptr<RingLink> link, PullRights pull);

}  // namespace weft::detail::shm
