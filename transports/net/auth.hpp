// How the two ends of a socket prove to each other that they hold the same key. It knows no socket.
//
//   connecting side                          listening side
//   an opening message, with a nonce   ->
//                                      <-    Challenge, with a nonce
//   Proof                              ->
//                                      <-    Proof
//
// The session's key is the HMAC of every byte of the first two messages, and all else is the HMAC of a label under it.
// Each side's nonce rules a replay out, and each side's label a reflection. The listening side proves last, so that
// connecting to it yields nothing to try guesses against.
#pragma once

#include <optional>

#include "engine/support/hmac.hpp"
#include "transports/net/message.hpp"

namespace weft::detail {

enum class Party : std::uint8_t { connecting, listening };
using Nonce = std::array<std::byte, 32>;

struct Challenge {
  static constexpr std::uint16_t type = 10;
  Nonce nonce{};
};

struct Proof {
  static constexpr std::uint16_t type = 11;
  std::array<Digest, 2> digests{};  ///< One for each key that the sender would use.
};

/// The secret that the two ends of one exchange share, and from which their further keys are derived.
class SessionKey {
 public:
  SessionKey(const Digest& key, const WireMessage& opening, const WireMessage& challenge);
  /// Knowing the value for one label tells nothing of another's.
  [[nodiscard]] Digest derive(std::string_view label) const { return hmac(key_, std::as_bytes(std::span{label})); }

 private:
  Digest key_;
};

/// One side's part in the exchange, from the challenge on.
class Authenticator {
 public:
  Authenticator(Party me, std::span<const Digest> keys, const WireMessage& opening, const WireMessage& challenge);

  /// Proves every key that this side holds or, once `check` has found the peer's key, only that one.
  [[nodiscard]] Proof proof() const;
  /// Returns the session key if the peer holds one of the keys.
  std::optional<SessionKey> check(const Proof& theirs);

 private:
  Party me_;
  std::vector<SessionKey> sessions_;
};

/// Ends each later message in a digest of its content, its direction and its place, so that none can be changed.
class MessageSigner {
 public:
  MessageSigner(Party me, const SessionKey& session);

  WireMessage sign(const WireMessage& message);
  /// Throws `Errc::protocol_error` unless it is the peer's next message, as it was sent.
  WireMessage verify(const WireMessage& sealed);

 private:
  struct MacChain {
    Digest key;
    std::uint64_t count = 0;
    Digest next(const WireMessage& message);
  };
  MacChain out_;
  MacChain in_;
};

}  // namespace weft::detail
