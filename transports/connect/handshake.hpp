// The messages of the handshake on a new connection, in which two workers find the lanes between them.
//
//   connecting side                          listening side
//   Opening                            ->                                 see authenticator.hpp
//                                      <-    Terms
//   TLS                                <->   TLS                          All that follows is encrypted.
//   Hello                              ->
//                                      <-    Welcome
//   TransportStep                      <->   TransportStep                for each transport that may work:
//                                                                         see transport_negotiator.hpp
//   dials the first rail's tcp paths   ->                                 only if the tcp lane is needed
//   Done                               ->
//                                      <-    Ready
#pragma once

#include "transports/connect/authenticator.hpp"
#include "transports/connect/registry.hpp"
#include "transports/net/handshake_socket.hpp"
#include "transports/tcp/rails.hpp"

namespace weft::detail {

using TransportName = WireText<Transport::Traits::longest_name>;
using WireName = WireText<256>;

/// What each side says of itself.
struct Introduction {
  /// A transport that the side's WEFT_TRANSPORTS allows. An unused entry has no name.
  struct AllowedTransport {
    TransportName name;
    std::uint8_t is_available = 0;
  };

  std::uint32_t trusts_network = 0;
  std::uint32_t has_gpu_driver = 0;
  ContextId context{};
  WireText<40> host;  ///< Differs between machines, and is the same in all containers on one.
  std::uint64_t eager_credit = 0;
  std::uint64_t max_unexpected = 0;
  std::array<AllowedTransport, max_transports> transports{};

  static Introduction of(const Environment& environment);
  /// Null if the side does not allow that transport.
  [[nodiscard]] const AllowedTransport* find(std::string_view name) const;
};

struct Hello {
  static constexpr std::uint16_t type = 7;
  Introduction side;
  WireName worker{};
  /// The socket's two addresses, if the listener is this user's and in the same network namespace. If that side sees
  /// the same two, nothing relays between them, and no other user can see or change a byte.
  Address from{};
  Address to{};
};

struct Welcome {
  static constexpr std::uint16_t type = 8;
  Introduction side;
  ContextId token{};  ///< Names the endpoint when further tcp sockets join it.
  tcp::RailOffer rails;
  WireName worker{};
  std::uint64_t is_direct = 0;  ///< Whether the addresses in the `Hello` are those that the listening side sees.
};

/// One step of one transport's `Negotiation`. Its `HandshakeSection` follows, or the reason if the sender declines.
struct TransportStep {
  static constexpr std::uint16_t type = 3;
  TransportName transport;
  std::uint8_t is_declined = 0;

  [[nodiscard]] WireMessage with(const HandshakeSection& section) const;
};

/// The connecting side has no more transports to negotiate.
struct Done {
  static constexpr std::uint16_t type = 4;
  std::uint64_t round_trip_ns = 0;  ///< The quickest of the handshake.
};

struct Ready {
  static constexpr std::uint16_t type = 5;
  std::uint64_t unused = 0;
};

/// May come in place of any message but the first. Its layout is the same in every version.
struct Rejection {
  static constexpr std::uint16_t type = 6;
  std::uint64_t code = 0;
  WireText<320> reason;
};

/// The key that further tcp sockets prove when they join the endpoint.
inline SharedKey join_key(const TlsSession& session) { return session.export_key("joins"); }

/// Throws the peer's reason if `message` is a `Rejection`.
void check_not_rejected(const WireMessage& message);
/// Tells the peer why the handshake ends, if it can still be told and has not ended it itself.
void reject(HandshakeSocket& socket, const Error& cause) noexcept;

template <class Message>
Message take_answer(const HandshakeSocket& socket) {
  check_not_rejected(socket.message());
  return socket.message().take<Message>();
}

}  // namespace weft::detail
