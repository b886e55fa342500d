// The outcome of a handshake.
#pragma once

#include <memory>

#include "transports/api/lane.hpp"

namespace weft::detail {

/// Both sides of a connection speak the same version. Any change to what crosses the wire raises it.
inline constexpr std::uint32_t wire_version = 7;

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
  std::string security;                      ///< How the peer was authenticated, and what is encrypted.
};

/// A worker's counts of its connections, and of the clients that its listeners turned away.
struct ConnectionCounts {
  /// What WEFT_MAX_CONNECTIONS limits: endpoints that have not ended, and handshakes that hold a `ConnectionSlot`.
  std::uint64_t connections = 0;
  /// The bytes that the unreceived messages and notes of departed peers take.
  std::uint64_t left_unreceived = 0;
  std::uint64_t strays_dropped = 0;
  std::uint64_t connections_refused = 0;
};

/// A handshake's hold on one of the places that WEFT_MAX_CONNECTIONS allows.
class ConnectionSlot : Immovable {
 public:
  explicit ConnectionSlot(ConnectionCounts& counts) noexcept : counts_(counts) { ++counts_.connections; }
  ~ConnectionSlot() { --counts_.connections; }

 private:
  ConnectionCounts& counts_;
};

}  // namespace weft::detail
