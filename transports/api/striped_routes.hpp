// The routes of a lane whose paths lie on rails: one path, the paths that puts may take, and all that reads may.
#pragma once

#include <span>

#include "transports/api/capabilities.hpp"

namespace weft::detail {

/// Over those of `paths` that are up, between host memory. `divisible_share` is the share of one path's cost that
/// further paths on its rail can take over.
std::vector<Route> striped_routes(std::string_view lane, const Cost& chunk_cost, double divisible_share,
                                  std::span<const Path> paths);

}  // namespace weft::detail
