// The lane between two processes on one host.
#pragma once

#include "transports/api/environment.hpp"
#include "transports/api/lane.hpp"
#include "transports/shm/link.hpp"
#include "transports/shm/routes.hpp"

namespace weft::detail::shm {

std::unique_ptr<Lane> make_lane(const Environment& environment, std::shared_ptr<RingLink> link, PullRights pull);

}  // namespace weft::detail::shm
