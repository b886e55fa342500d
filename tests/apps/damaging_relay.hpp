// A forwarded loopback port that flips one bit in each direction of every connection that carries enough.
#pragma once

#include <cstddef>
#include <cstdint>
#include <thread>
#include <vector>

namespace weft::test {

class DamagingRelay {
 public:
  /// The byte at `damaged_offset` of each stream is changed.
  DamagingRelay(std::uint16_t listener_port, std::size_t damaged_offset);
  DamagingRelay(const DamagingRelay&) = delete;
  DamagingRelay& operator=(const DamagingRelay&) = delete;
  ~DamagingRelay();

  [[nodiscard]] std::uint16_t port() const { return port_; }

 private:
  void accept_all(std::uint16_t listener_port, std::size_t damaged_offset);

  int socket_;
  std::uint16_t port_ = 0;
  std::vector<int> sockets_;  // These two belong to `acceptor_` until it ends.
  std::vector<std::thread> forwarders_;
  std::thread acceptor_;
};

}  // namespace weft::test
