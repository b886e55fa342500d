// Asking for a socket to join a lane.
#include "transports/tcp/join.hpp"

#include "engine/support/text.hpp"

namespace weft::detail::tcp {

void JoinRequest::start(Conversation& conversation) {
  if (key_) join_.nonce = random_value<Nonce>();
  conversation.send(join_);
}

bool JoinRequest::hear(Conversation& conversation) {
  const WireMessage& message = conversation.message();
  if (!key_) {
    static_cast<void>(message.take<Joined>());
    return true;
  }
  if (!prover_) {
    static_cast<void>(message.take<Challenge>());
    prover_.emplace(Party::connecting, std::span{&*key_, 1}, WireMessage::of(join_), message);
    conversation.send(prover_->proof());
  } else if (prover_->check(message.take<Proof>())) {
    key_.reset();
  } else {
    make_error(Errc::connection_refused, "what answered there is not this endpoint's peer").raise();
  }
  return false;
}

}  // namespace weft::detail::tcp
