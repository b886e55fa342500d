// What the copies of a context, and its workers, share.
#pragma once

#include "engine/config.hpp"
#include "engine/memory/region_state.hpp"
#include "transports/topology/topology.hpp"

namespace weft::detail {

class ContextCore {
 public:
  explicit ContextCore(const Settings& settings)
      : config(resolve_config(settings)), hints(load_hints(config.hints_file)) {}

  const Config config;
  const HintTable hints;
  const std::shared_ptr<Domain> domain = std::make_shared<Domain>();
};

}  // namespace weft::detail
