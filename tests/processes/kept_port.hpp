// A port for a process that is not there yet, or that will be killed and started again.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <string>
#include <system_error>

namespace weft::test {

/// A loopback port that a node can listen on, and that no other test can be given while the node is dead.
class KeptPort {
 public:
  KeptPort() {
    const int yes = 1;
    sockaddr_in place{.sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
    socklen_t size = sizeof place;
    if (::setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) != 0 ||
        ::bind(socket_, reinterpret_cast<sockaddr*>(&place), size) != 0 ||
        ::getsockname(socket_, reinterpret_cast<sockaddr*>(&place), &size) != 0) {
      throw std::system_error(errno, std::generic_category(), "keeping a port");
    }
    address = "127.0.0.1:" + std::to_string(ntohs(place.sin_port));
  }
  KeptPort(const KeptPort&) = delete;
  KeptPort& operator=(const KeptPort&) = delete;
  ~KeptPort() { ::close(socket_); }

  std::string address;

 private:
  int socket_ = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
};

}  // namespace weft::test
