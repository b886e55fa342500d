// Blocking sockets, and a thread for each direction of each connection.
#include "apps/damaging_relay.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <system_error>

namespace weft::test {
namespace {

sockaddr_in loopback(std::uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
}

void forward(int from, int to, std::size_t damaged_offset) {
  const int on = 1;
  setsockopt(to, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  std::vector<char> bytes(1 << 16);
  for (std::size_t offset = 0;;) {
    const ssize_t received = recv(from, bytes.data(), bytes.size(), 0);
    if (received <= 0) break;
    const auto size = static_cast<std::size_t>(received);
    if (damaged_offset >= offset && damaged_offset < offset + size) bytes[damaged_offset - offset] ^= 1;
    offset += size;
    if (send(to, bytes.data(), size, MSG_NOSIGNAL) != received) break;
  }
  shutdown(to, SHUT_WR);
}

}  // namespace

DamagingRelay::DamagingRelay(std::uint16_t listener_port, std::size_t damaged_offset)
    : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address = loopback(0);
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (bind(socket_, generic, size) != 0 || listen(socket_, SOMAXCONN) != 0 ||
      getsockname(socket_, generic, &size) != 0) {
    throw std::system_error{errno, std::generic_category(), "the relay cannot listen"};
  }
  port_ = ntohs(address.sin_port);
  acceptor_ = std::thread{&DamagingRelay::accept_all, this, listener_port, damaged_offset};
}

DamagingRelay::~DamagingRelay() {
  shutdown(socket_, SHUT_RDWR);
  acceptor_.join();
  for (const int open : sockets_) shutdown(open, SHUT_RDWR);
  for (std::thread& forwarder : forwarders_) forwarder.join();
  for (const int open : sockets_) close(open);
  close(socket_);
}

void DamagingRelay::accept_all(std::uint16_t listener_port, std::size_t damaged_offset) {
  const sockaddr_in address = loopback(listener_port);
  for (int near = 0; (near = accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
    const int far = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    sockets_.insert(sockets_.end(), {near, far});
    if (connect(far, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
      shutdown(near, SHUT_RDWR);
      continue;
    }
    forwarders_.emplace_back(forward, near, far, damaged_offset);
    forwarders_.emplace_back(forward, far, near, damaged_offset);
  }
}

}  // namespace weft::test
