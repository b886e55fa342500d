// Unix sockets between processes on one host: they carry descriptors and doorbells, and their end tells of the peer's
// death.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "engine/support/containers.hpp"
#include "engine/support/system.hpp"

namespace weft::detail::local {

inline constexpr std::size_t max_descriptors = 2;
/// How many connections a listening socket holds.
inline constexpr int listen_backlog = 128;

/// A name that starts with '@' is abstract, and leaves no file. Both throw, with the reason.
Fd listen_unix(const std::string& name);
Fd connect_unix(const std::string& name);
/// Removes the sockets that listeners have left in this folder by dying in the middle of a handshake.
void remove_stale_sockets(const std::string& directory);

/// One message, without blocking. False, with `errno` set, if it was not sent.
bool send_message(int socket, Bytes bytes, std::span<const int> descriptors = {}) noexcept;

struct Received {
  enum class Status : std::uint8_t { message, empty, ended };
  Status status = Status::empty;
  std::size_t size = 0;
  std::array<Fd, max_descriptors> descriptors;  ///< At the limit on open files, some are missing.
};
Received receive_message(int socket, std::span<std::byte> bytes) noexcept;

struct Credentials {
  pid_t pid;  ///< 0 if the peer is in a PID namespace that this process cannot see into.
  uid_t uid;
};
Credentials peer_credentials(int socket);

}  // namespace weft::detail::local
