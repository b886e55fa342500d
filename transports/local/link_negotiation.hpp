// The steps of a handshake that make a `PeerLink`. The transports between processes on one host build on them.
#pragma once

#include "transports/api/transport.hpp"
#include "transports/local/peer_link.hpp"

namespace weft::detail::local {

/// Names the Unix socket. With a shared secret it is all zeros, and both sides derive the values from their key.
struct LinkOffer {
  std::uint64_t socket_number = 0;
  ContextId token{};

  [[nodiscard]] LinkParameters parameters(const std::string& directory, std::size_t shared_size) const;
};

class LinkNegotiation : public Negotiation {
 public:
  HandshakeSection offer() override;
  HandshakeSection answer(const HandshakeSection& offer) override;
  HandshakeSection confirm(const HandshakeSection& answer) override;
  HandshakeSection complete(const HandshakeSection& confirmation) override;

 protected:
  LinkNegotiation(const Environment& environment, const PeerInfo& peer, std::size_t shared_size)
      : Negotiation(environment, peer), shared_size_(shared_size) {}
  /// Usable after `confirm` or `complete`.
  [[nodiscard]] PeerLink& link() noexcept;

 private:
  [[nodiscard]] LinkParameters parameters_for(LinkOffer offer) const;

  std::size_t shared_size_;
  LinkParameters parameters_;
  std::unique_ptr<UnixListener> listener_;
  std::unique_ptr<PeerLink> link_;
  Fd challenge_;
};

}  // namespace weft::detail::local
