// The listening side: it accepts sockets, and takes each through a handshake or hands it to the lane that it joins.
#pragma once

#include "transports/net/errand.hpp"
#include "transports/setup/handshake.hpp"
#include "transports/tcp/join.hpp"

namespace weft::detail {

class Acceptor : Immovable {
 public:
  /// `socket` is listening. `on_connection` is called from the loop, and must not destroy the acceptor.
  Acceptor(const Environment& environment, Fd socket, std::function<void(Connection)> on_connection);
  ~Acceptor();

 private:
  class Guest;
  void accept_all();

  Environment environment_;
  Fd socket_;
  Address bound_;
  std::function<void(Connection)> on_connection_;
  std::shared_ptr<tcp::JoinDesk> desk_ = std::make_shared<tcp::JoinDesk>();
  List<Guest> guests_;
  Watch watch_;
  Timer back_off_{Callback::to<&Acceptor::accept_all>(this)};
};

}  // namespace weft::detail
