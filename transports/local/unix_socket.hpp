// Unix sockets between processes on one host: they carry descriptors and doorbells, and their end tells of the peer's
// death.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "engine/support/containers.hpp"
#include "engine/support/system.hpp"

namespace weft::detail::local {

inline constexpr std::size_t max_descriptors = 2;
/// How many connections a listening socket holds.
inline constexpr int listen_backlog = 128;
inline constexpr uid_t nobody = 65534;

/// A name that starts with '@' is abstract, and leaves no file. Both throw, with the reason.
Fd listen_unix(const std::string& name);
Fd connect_unix(const std::string& name);
/// Removes the sockets that listeners have left in this folder by dying in the middle of a handshake.
void remove_stale_sockets(const std::string& directory);

struct Credentials {
  pid_t pid = 0;                       ///< 0 if it is in a PID namespace that this process cannot see into.
  uid_t uid = static_cast<uid_t>(-1);  ///< No user has this one.
};
/// Who is at the other end. Nothing if the kernel names this very process, as gVisor does whoever it is. From then on
/// the socket's messages carry their `sender`, so each end calls this before its first.
std::optional<Credentials> identify_peer(int socket);

/// One message, without blocking. False, with `errno` set, if it was not sent.
bool send_message(int socket, Bytes bytes, std::span<const int> descriptors = {}) noexcept;

struct Received {
  enum class Status : std::uint8_t { message, empty, ended };
  Status status = Status::empty;
  std::size_t size = 0;
  std::array<Fd, max_descriptors> descriptors;  ///< At the limit on open files, some are missing.
  Credentials sender;  ///< From the kernel: see `identify_peer`. Under gVisor, its `pid` may be a thread's.
};
Received receive_message(int socket, std::span<std::byte> bytes) noexcept;

}  // namespace weft::detail::local
