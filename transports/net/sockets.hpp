// TCP sockets, made the way that an embedded library must: non-blocking and closed on exec.
#pragma once

#include <chrono>

#include "engine/support/system.hpp"
#include "transports/net/address.hpp"

namespace weft::detail {

/// Throws `Errc::address_unavailable`.
Fd listen_tcp(const Address& address);
/// Starts connecting, out of `device` if it is not empty. Throws if that fails at once.
Fd start_connect(const Address& address, const std::string& device = {});
/// Throws if the socket, which has become writable, did not connect.
void check_connected(int socket);
/// How long a socket that has just been accepted had been waiting for that.
std::chrono::milliseconds time_queued(int socket) noexcept;
/// Has the kernel probe the peer's a few times in each `keepalive`.
void tune_socket(int socket, std::chrono::nanoseconds keepalive) noexcept;
/// Has small writes leave at once.
void disable_nagle(int socket) noexcept;

/// What the kernel knows of a connection.
struct SocketHealth {
  std::uint64_t unacknowledged_bytes = 0;
  std::uint64_t overhead_bytes = 0;  ///< What encryption has added to all that was sent.
  /// How long it has been resending without an answer.
  std::chrono::milliseconds unanswered{0};
  /// How long ago the peer's kernel last sent data or an acknowledgement.
  std::chrono::milliseconds silence{0};
};
SocketHealth health_of(int socket) noexcept;

}  // namespace weft::detail
