// A worker's counts of its connections, and of the clients that its listeners turned away.
#pragma once

#include <cstdint>

#include "engine/support/containers.hpp"

namespace weft::detail {

struct ConnectionCounts {
  /// What WEFT_MAX_CONNECTIONS limits: endpoints that have not ended, and handshakes that hold a `ConnectionSlot`.
  std::uint64_t connections = 0;
  std::uint64_t strays_dropped = 0;
  std::uint64_t connections_refused = 0;
};

/// A handshake's hold on one of the places that WEFT_MAX_CONNECTIONS allows.
class ConnectionSlot : Immovable {
 public:
  explicit ConnectionSlot(ConnectionCounts& connection_counts) noexcept : connection_counts_(connection_counts) {
    ++connection_counts_.connections;
  }
  ~ConnectionSlot() { --connection_counts_.connections; }

 private:
  ConnectionCounts& connection_counts_;
};

}  // namespace weft::detail
