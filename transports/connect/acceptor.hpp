// A listening socket: it starts a handshake for each client, and keeps silent clients from crowding out real ones.
#pragma once

#include "transports/connect/server_handshake.hpp"

namespace weft::detail {

class Acceptor : Immovable {
 public:
  /// `socket` is listening. `on_connection` is called from the loop, and must not destroy the acceptor.
  Acceptor(const Environment& environment, const Authenticator& authenticator, ConnectionCounts& connection_counts,
           Fd socket, std::function<void(Connection)> on_connection);
  ~Acceptor();

 private:
  void accept_all();
  [[nodiscard]] bool has_room_for_handshake() const;
  void report_shortage(int number);
  /// Drops the unidentified clients that have been silent for too long. Returns whether there were any.
  bool drop_silent_clients();

  Fd socket_;
  ListenerState listener_;
  List<ServerHandshake> handshakes_;
  Clock::time_point next_report_{};
  Watch watch_;
  Timer back_off_{Callback::to<&Acceptor::accept_all>(this)};
};

}  // namespace weft::detail
