// The digests behind auth.hpp.
#include "transports/net/auth.hpp"

#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

std::vector<std::byte> concatenate(std::initializer_list<Bytes> parts) {
  std::size_t size = 0;
  for (const Bytes part : parts) size += part.size();
  std::vector<std::byte> all(size);
  std::byte* end = all.data();
  for (const Bytes part : parts) end = put_bytes(end, part);
  return all;
}

Party opposite(Party party) { return party == Party::connecting ? Party::listening : Party::connecting; }

Digest derive_for(Party party, std::string_view purpose, const SessionKey& session) {
  return session.derive(concat(party == Party::connecting ? "connecting side's " : "listening side's ", purpose));
}

}  // namespace

// Each message states its own size, so no two pairs of them make the same bytes.
SessionKey::SessionKey(const Digest& key, const WireMessage& opening, const WireMessage& challenge)
    : key_(hmac(key, concatenate({opening.bytes(), challenge.bytes()}))) {}

Authenticator::Authenticator(Party me, std::span<const Digest> keys, const WireMessage& opening,
                             const WireMessage& challenge)
    : me_(me) {
  for (const Digest& key : keys) sessions_.emplace_back(key, opening, challenge);
}

Proof Authenticator::proof() const {
  Proof mine;
  for (std::size_t i = 0; i < sessions_.size(); ++i) mine.digests.at(i) = derive_for(me_, "proof", sessions_[i]);
  return mine;
}

std::optional<SessionKey> Authenticator::check(const Proof& theirs) {
  std::optional<SessionKey> shared;
  for (const SessionKey& session : sessions_) {
    const Digest expected = derive_for(opposite(me_), "proof", session);
    for (const Digest& digest : theirs.digests) {
      if (are_equal(digest, expected) && !shared) shared = session;
    }
  }
  if (shared) sessions_.assign(1, *shared);
  return shared;
}

MessageSigner::MessageSigner(Party me, const SessionKey& session)
    : out_{derive_for(me, "seal", session)}, in_{derive_for(opposite(me), "seal", session)} {}

Digest MessageSigner::MacChain::next(const WireMessage& message) {
  const std::uint64_t place = count++;
  return hmac(key, concatenate({bytes_of(place), message.bytes()}));
}

WireMessage MessageSigner::sign(const WireMessage& message) {
  const Digest digest = out_.next(message);
  return {message.type(), concatenate({message.body(), digest})};
}

WireMessage MessageSigner::verify(const WireMessage& sealed) {
  const Bytes body = sealed.body();
  Digest digest{};
  Bytes tail = body.last(std::min(body.size(), digest.size()));
  WireMessage message{sealed.type(), body.first(body.size() - tail.size())};
  if (!take_front(tail, digest) || !are_equal(digest, in_.next(message))) {
    make_error(Errc::protocol_error, "a handshake message was changed on its way").raise();
  }
  return message;
}

}  // namespace weft::detail
