// What the lanes of one worker are given to work with.
#pragma once

#include "engine/memory/region_state.hpp"
#include "engine/runtime/event_loop.hpp"
#include "engine/settings/config.hpp"
#include "transports/topology/topology.hpp"

namespace weft::detail {

class GpuQueue;
class GpuSupport;
namespace verbs {
class CardRegistry;
class WorkerResources;
}  // namespace verbs

/// All of it outlives the lanes.
struct Environment {
  EventLoop& loop;
  Domain& domain;
  const Config& config;
  const HintTable& hints;
  // Both are null without a driver.
  const GpuSupport* gpu_support = nullptr;
  GpuQueue* gpu_queue = nullptr;
  // Both are null without an RDMA device, or if the settings leave verbs out.
  verbs::CardRegistry* cards = nullptr;
  verbs::WorkerResources* rdma = nullptr;
  std::string_view worker_name{};
};

}  // namespace weft::detail
