// A device list as its worker knows it. Its memory lasts as long as a handle does, even after the worker has gone.
#pragma once

#include <deque>
#include <unordered_map>

#include "device/actor/post_batcher.hpp"
#include "device/cuda/driver_thread.hpp"

namespace weft::detail::cuda {

class ChannelSet;

struct ListState : Immovable {
  /// What a record's element stands for.
  struct Target {
    PostBatcher* batcher;
    std::uint32_t key;
    std::uint64_t offset;
    std::uint64_t size;
  };

  std::optional<UnmapPause> pause;  ///< Not before it is mapped, which may need an old mapping closed.
  std::optional<KernelMemory> on_gpu;
  std::optional<KernelMemory> peer_statuses;
  std::shared_ptr<ChannelSet> channels;

  std::deque<PostBatcher> batchers;
  std::vector<Target> targets;
  bool has_queued = false;  ///< Whether kernels may post through it at all.
  std::uint32_t id = 0;
};

/// The lists of one worker, by the ids in their records.
using ListTable = std::unordered_map<std::uint32_t, std::shared_ptr<ListState>>;

}  // namespace weft::detail::cuda
