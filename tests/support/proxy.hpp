// A forwarded loopback port that can misbehave: the network between two tcp peers, under a test's control.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace weft::test {

enum class Fault : std::uint8_t {
  reset,   ///< Both ends get an RST. Bytes on their way are lost.
  finish,  ///< Both ends get a FIN. Bytes on their way are lost.
  stall,   ///< Nothing is read or delivered, so senders back up. Neither end learns that the other has closed.
  hold,    ///< The same, but senders see their bytes leave. `release` delivers them late, even from a closed end.
};

enum class Direction : std::uint8_t { to_listener, to_connector };

/// Forwards its port to another on its own thread. Connections are numbered from 0 in the order that they came.
/// Any thread may call, and a call has taken effect when it returns. Naming an unknown connection throws.
class Proxy {
 public:
  explicit Proxy(std::uint16_t listener_port);
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy();

  /// What to connect to.
  [[nodiscard]] std::string address() const;

  void inject(std::size_t connection, Fault fault);
  /// Injects `fault` once exactly `bytes` more have been delivered in `direction`.
  void inject_after(std::size_t connection, Direction direction, std::uint64_t bytes, Fault fault);
  /// Holds one direction, and lets the other pass.
  void withhold(std::size_t connection, Direction direction);
  /// Ends a stall or a hold, a rate limit, and any fault that is still to come.
  void release(std::size_t connection);
  /// Limits each direction.
  void limit_rate(std::size_t connection, std::uint64_t bytes_per_second);
  /// While set, new connections are reset at once, and get no number.
  void refuse(bool refusing);

  /// How many connections there have been.
  [[nodiscard]] std::size_t connections() const;
  [[nodiscard]] std::size_t refused() const;
  /// The numbers of those that have neither ended nor been cut.
  [[nodiscard]] std::vector<std::size_t> open_connections() const;
  [[nodiscard]] bool is_open(std::size_t connection) const;
  [[nodiscard]] std::uint64_t delivered(std::size_t connection, Direction direction) const;
  /// Bytes taken from the sender and not yet delivered.
  [[nodiscard]] std::size_t held(std::size_t connection, Direction direction) const;

 private:
  class Connection;

  void run();
  void accept_all();
  void wake() const;

  const std::uint16_t listener_port_;
  const int socket_;
  const int wake_event_;

  mutable std::mutex mutex_;  // Guards the fields below. The thread lets go of it only to wait.
  std::vector<std::unique_ptr<Connection>> connections_;
  std::size_t refused_ = 0;
  bool refusing_ = false;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace weft::test
