// A listening socket: it accepts, and keeps those who say nothing from crowding out those who have something to say.
#pragma once

#include "transports/connect/server_handshake.hpp"

namespace weft::detail {

class Acceptor : Immovable {
 public:
  /// `socket` is listening. `on_connection` is called from the loop, and must not destroy the acceptor.
  Acceptor(const Environment& environment, ConnectionCounts& connection_counts, Fd socket,
           std::function<void(Connection)> on_connection);
  ~Acceptor();

 private:
  void accept_all();
  /// Says whether there were any.
  bool drop_silent_strangers();

  Fd socket_;
  ListenerState listener_;
  List<ServerHandshake> handshakes_;
  Watch watch_;
  Timer back_off_{Callback::to<&Acceptor::accept_all>(this)};
};

}  // namespace weft::detail
