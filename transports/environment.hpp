// What the lanes of one worker are given to work with.
#pragma once

#include "engine/config.hpp"
#include "engine/event_loop.hpp"
#include "engine/memory/region_state.hpp"
#include "transports/topology/topology.hpp"

namespace weft::detail {

/// All of it outlives the lanes.
struct Environment {
  EventLoop& loop;
  Domain& domain;
  const Config& config;
  const HintTable& hints;
};

}  // namespace weft::detail
