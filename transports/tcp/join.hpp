// How one more socket joins a tcp lane. Only the connecting side dials, so one forwarded port is enough.
//
//   Knock                              ->
//   TLS                                <->   TLS            with a key from the session of the endpoint's first socket
//   Join                               ->
//                                      <-    Joined
#pragma once

#include <map>

#include "engine/memory/key.hpp"
#include "transports/net/handshake_socket.hpp"
#include "transports/tcp/rails.hpp"
#include "transports/tcp/record.hpp"

namespace weft::detail::tcp {

/// What a socket is for. Index 0 is the message socket; the others are paths.
struct PathRole {
  static constexpr std::uint32_t max_index = 64 * 64;

  std::uint64_t min_chunk = 0;
  std::uint16_t rail = 0;
  std::uint16_t rank = 0;
  std::uint16_t paths = 0;  ///< On this rail, the paths with a rank below this carry puts as well as reads.
  std::uint16_t unused = 0;

  static PathRole on(const Rail& planned, std::size_t rail, unsigned rank) {
    return {planned.hints.min_chunk, static_cast<std::uint16_t>(rail), static_cast<std::uint16_t>(rank),
            static_cast<std::uint16_t>(planned.hints.paths)};
  }
};

struct Knock {
  static constexpr std::uint16_t type = 15;
  ContextId token{};  ///< From the first socket's handshake. It names the endpoint.
};

struct Join {
  static constexpr std::uint16_t type = 16;
  SocketId socket{};
  PathRole role;
};

struct Joined {
  static constexpr std::uint16_t type = 17;
  std::uint64_t unused = 0;
};

struct JoinedSocket {
  Join join;
  SecuredSocket link;
};

/// What a listener needs to check a joining socket, and to hand it to its endpoint.
struct JoinTarget {
  SharedKey key{};
  std::function<void(JoinedSocket)> take;

  /// Each dial has a higher epoch than the last for its index, which exposes one that was held up on its way.
  [[nodiscard]] bool is_fresh(const SocketId& id) const {
    const auto last = last_epochs.find(id.index);
    return id.index <= PathRole::max_index && (last == last_epochs.end() || id.epoch > last->second);
  }
  std::map<std::uint32_t, std::uint32_t> last_epochs{{0, 0}};  ///< The handshake's own socket is the first.
};

/// A listener's endpoints, by the token that their joining sockets present.
using JoinRegistry = std::map<ContextId, JoinTarget>;

}  // namespace weft::detail::tcp
