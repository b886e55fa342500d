// The system calls behind unix_socket.hpp.
#include "transports/local/unix_socket.hpp"

#include <weft/result.hpp>

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "engine/support/assert.hpp"
#include "engine/support/own_sockets.hpp"
#include "engine/support/text.hpp"

namespace weft::detail::local {
namespace {

using Attach = int (*)(int, const sockaddr*, socklen_t);

Fd open_unix(const std::string& name, Attach attach, const char* verb, int type = SOCK_SEQPACKET) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  if (name.size() >= sizeof address.sun_path) {
    make_error(Errc::invalid_setting, "the socket path ", name, " is too long: shorten WEFT_SHM_DIRECTORY").raise();
  }
  name.copy(address.sun_path, name.size());
  if (name.starts_with('@')) address.sun_path[0] = '\0';
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + name.size());
  Fd fd = open_own_socket(AF_UNIX, type);
  if (!fd || attach(fd.get(), reinterpret_cast<const sockaddr*>(&address), size) != 0) {
    throw_system_error(concat(verb, " the Unix socket ", name));
  }
  return fd;
}

struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(sizeof(int) * max_descriptors) + CMSG_SPACE(sizeof(ucred))> bytes{};
};

void take_descriptors(const cmsghdr& header, Received& received) noexcept {
  for (std::size_t i = 0; i < (header.cmsg_len - CMSG_LEN(0)) / sizeof(int); ++i) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(&header) + i * sizeof(int), sizeof number);
    Fd fd{number};
    if (i < max_descriptors) received.descriptors[i] = std::move(fd);
  }
}

Credentials sender_in(const cmsghdr& header) noexcept {
  ucred sender{};
  std::memcpy(&sender, CMSG_DATA(&header), sizeof sender);
  // That is what the kernel fills in for a message that was sent without credentials.
  if (sender.pid == 0 && sender.uid == nobody) return {};
  // Linux gives the real user id.
  return {sender.pid, sender.pid == ::getpid() ? ::geteuid() : sender.uid};
}

}  // namespace

Fd listen_unix(const std::string& name) {
  const Attach attach = [](int fd, const sockaddr* address, socklen_t size) {
    return ::bind(fd, address, size) == 0 ? ::listen(fd, listen_backlog) : -1;
  };
  return open_unix(name, attach, "listen on");
}

Fd connect_unix(const std::string& name) { return open_unix(name, ::connect, "reach"); }

void remove_stale_sockets(const std::string& directory) {
  // Connecting with another socket type finds stale sockets without disturbing live ones, which answer EPROTOTYPE.
  const Attach refused = [](int fd, const sockaddr* address, socklen_t size) {
    return ::connect(fd, address, size) != 0 && errno == ECONNREFUSED ? 0 : -1;
  };
  std::error_code failure;
  std::error_code ignored;
  for (std::filesystem::directory_iterator entry{directory, failure}, end; !failure && entry != end;
       entry.increment(failure)) {
    const std::string name = entry->path().filename();
    constexpr std::string_view prefix = "weft-";
    const bool is_ours = name.starts_with(prefix) && entry->is_socket(ignored) &&
                         name.find_first_not_of("0123456789", prefix.size()) == std::string::npos;
    if (is_ours && attempt([&] { return open_unix(entry->path(), refused, "probe", SOCK_DGRAM); }))
      std::filesystem::remove(entry->path(), ignored);
  }
}

bool send_message(int socket, Bytes bytes, std::span<const int> descriptors) noexcept {
  iovec piece{const_cast<std::byte*>(bytes.data()), bytes.size()};
  msghdr message{};
  message.msg_iov = &piece;
  message.msg_iovlen = 1;
  ControlBuffer control;
  if (!descriptors.empty()) {
    WEFT_ASSERT(descriptors.size() <= max_descriptors);
    message.msg_control = control.bytes.data();
    message.msg_controllen = CMSG_SPACE(descriptors.size_bytes());
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(descriptors.size_bytes());
    std::memcpy(CMSG_DATA(header), descriptors.data(), descriptors.size_bytes());
  }
  return ::sendmsg(socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT) >= 0;
}

Received receive_message(int socket, std::span<std::byte> bytes) noexcept {
  iovec piece{bytes.data(), bytes.size()};
  ControlBuffer control;
  msghdr message{};
  message.msg_iov = &piece;
  message.msg_iovlen = 1;
  message.msg_control = control.bytes.data();
  message.msg_controllen = control.bytes.size();
  Received received;
  const ssize_t size = ::recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return received;
  received.status = size > 0 ? Received::Status::message : Received::Status::ended;
  if (size <= 0) return received;
  received.size = static_cast<std::size_t>(size);
  for (cmsghdr* header = CMSG_FIRSTHDR(&message); header != nullptr; header = CMSG_NXTHDR(&message, header)) {
    if (header->cmsg_level != SOL_SOCKET) continue;
    if (header->cmsg_type == SCM_RIGHTS) take_descriptors(*header, received);
    if (header->cmsg_type == SCM_CREDENTIALS) received.sender = sender_in(*header);
  }
  return received;
}

std::optional<Credentials> identify_peer(int socket) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  if (::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size) != 0) throw_system_error("identify the peer");
  if (credentials.pid != ::getpid()) return Credentials{credentials.pid, credentials.uid};
  const int on = 1;
  if (::setsockopt(socket, SOL_SOCKET, SO_PASSCRED, &on, sizeof on) != 0) throw_system_error("identify the peer");
  return std::nullopt;
}

}  // namespace weft::detail::local
