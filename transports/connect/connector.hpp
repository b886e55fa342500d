// The connecting side of a handshake.
#pragma once

#include "transports/connect/connection.hpp"
#include "transports/connect/handshake.hpp"
#include "transports/net/timed_task.hpp"

namespace weft::detail {

/// The worker that a caller means to reach, when it knows more than an address.
struct ExpectedPeer {
  std::string worker_name;
  ContextId context{};
};

/// Destroying a connector gives the attempt up.
class Connector : Immovable {
 public:
  /// `on_end` is called once, from the loop. It must destroy the connector.
  Connector(const Environment& environment, const Authenticator& authenticator, ConnectionCounts& connection_counts,
            std::string address, std::optional<ExpectedPeer> expected, std::function<void(Result<Connection>)> on_end);

 private:
  Coroutine run();
  void check_can_connect(const HostPort& name) const;

  Environment environment_;
  const Authenticator& authenticator_;
  ConnectionCounts& connection_counts_;
  ConnectionSlot slot_{connection_counts_};
  std::string address_;
  std::optional<ExpectedPeer> expected_;
  std::unique_ptr<HandshakeSocket> channel_;
  Connection connection_;
  TimedTask task_;
};

}  // namespace weft::detail
