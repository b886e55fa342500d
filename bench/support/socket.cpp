// The buffers' sizes are left to the kernel: fixed ones of 128 and 512 KiB were slower.
#include "support/socket.hpp"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <utility>

namespace weft::bench {
namespace {

void move_pieces(int socket, std::span<iovec> pieces, bool is_write) {
  while (!pieces.empty()) {
    msghdr message{};
    message.msg_iov = pieces.data();
    message.msg_iovlen = pieces.size();
    const auto [first, size] = pieces.front();
    constexpr int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
    ssize_t result = 0;
    if (pieces.size() == 1) {
      result = is_write ? send(socket, first, size, flags) : recv(socket, first, size, flags);
    } else {
      result = is_write ? sendmsg(socket, &message, flags) : recvmsg(socket, &message, flags);
    }
    if (result == 0) throw std::system_error{ECONNRESET, std::generic_category(), "recv"};
    if (result < 0 && errno == EAGAIN) {
      // Unlike a retry, this leaves the socket unlocked, which pays if more than one packet is to come.
      pollfd wanted{socket, static_cast<short>(is_write ? POLLOUT : POLLIN), 0};
      while ((is_write || pieces.size() > 1 || size > 1024) && poll(&wanted, 1, 0) == 0) {
      }
      continue;
    }
    auto moved = static_cast<std::size_t>(checked(result, "a socket call"));
    for (; !pieces.empty() && moved >= pieces.front().iov_len; pieces = pieces.subspan(1))
      moved -= pieces.front().iov_len;
    if (moved == 0) continue;
    pieces.front() = {static_cast<std::byte*>(pieces.front().iov_base) + moved, pieces.front().iov_len - moved};
  }
}

}  // namespace

Socket::Socket() : descriptor_(checked(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket")) {
  const int on = 1;  // An accepted socket inherits it.
  checked(setsockopt(descriptor_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "TCP_NODELAY");
}

Socket::~Socket() { close(descriptor_); }

sockaddr_in Socket::listen(const char* host) const {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  checked(inet_pton(AF_INET, host, &address.sin_addr) - 1, host);
  socklen_t size = sizeof address;
  checked(bind(descriptor_, reinterpret_cast<sockaddr*>(&address), size), "bind");
  checked(::listen(descriptor_, 1), "listen");
  checked(getsockname(descriptor_, reinterpret_cast<sockaddr*>(&address), &size), "getsockname");
  return address;
}

void Socket::accept() { close(std::exchange(descriptor_, checked(::accept(descriptor_, nullptr, nullptr), "accept"))); }

void Socket::connect(const sockaddr_in& address) const {
  checked(::connect(descriptor_, reinterpret_cast<const sockaddr*>(&address), sizeof address), "connect");
}

void Socket::write(std::span<iovec> pieces) const { move_pieces(descriptor_, pieces, true); }
void Socket::read(std::span<iovec> pieces) const { move_pieces(descriptor_, pieces, false); }

void Socket::write(std::span<const std::byte> bytes) const {
  iovec piece{const_cast<std::byte*>(bytes.data()), bytes.size()};
  write({&piece, 1});
}

void Socket::read(std::span<std::byte> bytes) const {
  iovec piece{bytes.data(), bytes.size()};
  read({&piece, 1});
}

}  // namespace weft::bench
