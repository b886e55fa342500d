// Each step does one side's part of the set-up that peer_link.hpp shows.
#include "transports/local/link_negotiation.hpp"

#include "engine/support/assert.hpp"
#include "engine/support/text.hpp"

namespace weft::detail::local {

LinkParameters LinkOffer::parameters(const std::string& directory, std::size_t shared_size) const {
  // The peer gives only a number, so it cannot lead this side to another program's socket.
  return {concat("weft-", socket_number), directory, token, shared_size};
}

LinkParameters LinkNegotiation::parameters_for(LinkOffer offer) const {
  if (peer_.key) offer = HandshakeSection{std::as_bytes(std::span{*peer_.key})}.as<LinkOffer>();
  return offer.parameters(environment_.config.shm_directory, shared_size_);
}

HandshakeSection LinkNegotiation::offer() {
  const LinkOffer mine = peer_.key ? LinkOffer{} : LinkOffer{random_value<std::uint64_t>(), random_value<ContextId>()};
  listener_ = std::make_unique<UnixListener>(parameters_for(mine));
  return HandshakeSection::of(mine);
}

HandshakeSection LinkNegotiation::answer(const HandshakeSection& offer) {
  parameters_ = parameters_for(offer.as<LinkOffer>());
  link_ = std::make_unique<PeerLink>(PeerLink::connect(parameters_, environment_.domain));
  challenge_ = link_->take_challenge();
  return {};
}

HandshakeSection LinkNegotiation::confirm(const HandshakeSection& /*answer*/) {
  WEFT_ASSERT(listener_ != nullptr);
  link_ = std::make_unique<PeerLink>(listener_->accept(environment_.domain));
  challenge_ = link_->take_challenge();
  listener_.reset();
  return {};
}

HandshakeSection LinkNegotiation::complete(const HandshakeSection& /*confirmation*/) {
  link().complete(parameters_);
  return {};
}

PeerLink& LinkNegotiation::link() noexcept {
  WEFT_ASSERT(link_ != nullptr);
  return *link_;
}

}  // namespace weft::detail::local
