// The outcome of a handshake.
#pragma once

#include <memory>

#include "transports/api/lane.hpp"

namespace weft::detail {

/// Both sides of a connection speak the same version. Any change to what crosses the wire raises it.
inline constexpr std::uint32_t wire_version = 3;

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
  std::string no_gpu_lane;                   ///< Why no lane maps the peer's GPU memory, or empty if one does.
  bool is_authenticated = false;             ///< Whether both sides have proved a shared secret.
};

}  // namespace weft::detail
