// The outcome of a handshake.
#pragma once

#include <memory>

#include "transports/api/lane.hpp"
#include "transports/connect/terms.hpp"

namespace weft::detail {

struct Connection {
  std::string name;         ///< The peer's `host:port`.
  std::string worker_name;  ///< What the peer's worker calls itself.
  ContextId context{};      ///< The peer's.
  /// How many messages, and how many bytes of their payload, the peer will hold unreceived.
  std::uint64_t message_credit = 0;
  std::uint64_t byte_credit = 0;
  std::vector<std::unique_ptr<Lane>> lanes;  ///< Not yet started. The first carries the frames.
  std::vector<std::string> fallbacks;        ///< Where a slower way stands in, and why.
  bool may_use_gpus = false;                 ///< Whether either side has a driver.
  std::string no_gpu_lane;                   ///< Why there is no cuda_ipc lane.
  Terms terms{};
};

}  // namespace weft::detail
