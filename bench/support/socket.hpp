// A plain tcp socket that never sleeps.
#pragma once

#include <netinet/in.h>
#include <sys/uio.h>

#include <cerrno>
#include <cstdint>
#include <span>
#include <system_error>

namespace weft::bench {

template <class Number>
Number checked(Number result, const char* call) {
  if (result < 0) throw std::system_error{errno, std::generic_category(), call};
  return result;
}

class Socket {
 public:
  Socket();
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket();

  [[nodiscard]] sockaddr_in listen(const char* host = "127.0.0.1") const;
  /// Gives up listening for the first connection.
  void accept();
  void connect(const sockaddr_in& address) const;

  /// These use up the list.
  void write(std::span<iovec> pieces) const;
  void read(std::span<iovec> pieces) const;

  void write(std::span<const std::byte> bytes) const;
  void read(std::span<std::byte> bytes) const;

 private:
  int descriptor_;
};

}  // namespace weft::bench
