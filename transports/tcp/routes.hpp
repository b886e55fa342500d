// What a tcp lane can do, and at what cost.
#pragma once

#include "transports/api/capabilities.hpp"

namespace weft::detail::tcp {

/// All but the paths and routes.
Capabilities describe();
std::vector<Route> routes_over(std::span<const Path> paths);

}  // namespace weft::detail::tcp
