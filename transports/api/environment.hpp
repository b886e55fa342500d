// What the lanes of one worker are given to work with.
#pragma once

#include "engine/memory/region_state.hpp"
#include "engine/runtime/event_loop.hpp"
#include "engine/settings/config.hpp"
#include "transports/topology/topology.hpp"

namespace weft::detail {

class GpuQueue;
class GpuSupport;
class Transport;

/// A transport, with what it keeps for one worker.
struct WorkerTransport {
  const Transport* transport;
  std::shared_ptr<void> state;
};

/// Everything that it refers to outlives the lanes.
struct Environment {
  EventLoop& loop;
  Domain& domain;
  const Config& config;
  const HintTable& hints;
  // Both are null without a driver.
  const GpuSupport* gpu_support = nullptr;
  GpuQueue* gpu_queue = nullptr;
  std::span<const WorkerTransport> transports{};  ///< All that are registered, in the registry's order.
  std::string_view worker_name{};
  /// In the copy that a transport is given: what its `open_worker` returned.
  void* transport_state = nullptr;
};

}  // namespace weft::detail
