// The lane over TCP: one socket for frames, so that they never queue behind bulk data, and one for each path.
// Any socket may die. Frames then move to another, and chunks come back to be posted again.
#pragma once

#include "transports/api/lane.hpp"
#include "transports/tcp/dialer.hpp"

namespace weft::detail::tcp {

struct LaneSetup {
  ContextId token{};
  Fd message_socket{};
  /// That of the message socket. Without one no socket of the lane is encrypted, once it has joined.
  std::unique_ptr<TlsSession> session{};
  std::vector<JoinedSocket> paths{};
  std::unique_ptr<Dialer> dialer{};               ///< On the connecting side.
  std::shared_ptr<JoinRegistry> join_registry{};  ///< On the listening side.
  std::uint64_t round_trip_ns = 0;                ///< As the handshake has found it.
};

std::unique_ptr<Lane> make_lane(const Environment& environment, LaneSetup setup);

}  // namespace weft::detail::tcp
