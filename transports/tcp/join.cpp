// Asking for a socket to join a lane.
#include "transports/tcp/join.hpp"

#include "engine/support/text.hpp"

namespace weft::detail::tcp {

void JoinRequest::start(HandshakeSocket& handshake) {
  if (key_) join_.nonce = random_value<Nonce>();
  handshake.send(join_);
}

bool JoinRequest::on_message(HandshakeSocket& handshake) {
  const WireMessage& message = handshake.message();
  if (!key_) {
    static_cast<void>(message.take<Joined>());
    return true;
  }
  if (!authenticator_) {
    static_cast<void>(message.take<Challenge>());
    authenticator_.emplace(Party::connecting, std::span{&*key_, 1}, WireMessage::of(join_), message);
    handshake.send(authenticator_->proof());
  } else if (authenticator_->check(message.take<Proof>())) {
    key_.reset();
  } else {
    make_error(Errc::connection_refused, "what answered there is not this endpoint's peer").raise();
  }
  return false;
}

}  // namespace weft::detail::tcp
