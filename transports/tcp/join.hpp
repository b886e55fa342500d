// How one more socket joins a tcp lane. Only the connecting side dials, so one forwarded port is enough.
#pragma once

#include <map>

#include "engine/memory/key.hpp"
#include "transports/net/conversation.hpp"
#include "transports/tcp/rails.hpp"
#include "transports/tcp/record.hpp"

namespace weft::detail::tcp {

/// What a socket is for. Index 0 is the message socket; the others are paths.
struct PathRole {
  static constexpr std::uint32_t max_index = 64 * 64;

  std::uint64_t min_chunk = 0;
  std::uint16_t rail = 0;
  std::uint16_t rank = 0;
  std::uint16_t paths = 0;  ///< Of its rail, the ranks below this serve puts too.
  std::uint16_t unused = 0;

  static PathRole on(const Rail& planned, std::size_t rail, unsigned rank) {
    return {planned.hints.min_chunk, static_cast<std::uint16_t>(rail), static_cast<std::uint16_t>(rank),
            static_cast<std::uint16_t>(planned.hints.paths)};
  }
};

struct Join {
  static constexpr std::uint16_t type = 16;
  ContextId token{};  ///< From the first socket's handshake. It binds this socket to that endpoint.
  SocketId socket{};
  PathRole role;
};

struct Joined {
  static constexpr std::uint16_t type = 17;
  std::uint64_t unused = 0;
};

struct JoinedSocket {
  Join join;
  Fd socket;
};

/// Where a listener finds who takes the sockets that come with a token.
using JoinDesk = std::map<ContextId, std::function<void(JoinedSocket)>>;

}  // namespace weft::detail::tcp
