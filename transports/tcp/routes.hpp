// What a tcp lane can do, and at what cost.
#pragma once

#include "transports/capabilities.hpp"
#include "transports/tcp/join.hpp"

namespace weft::detail::tcp {

/// All but the paths and routes.
Capabilities describe();
/// The routes over those of `paths` that are up. `roles` has the same indices.
std::vector<Route> routes_over(std::span<const Path> paths, std::span<const PathRole> roles);

}  // namespace weft::detail::tcp
