// Loopback sockets on which a test itself speaks, to a listener or to a connecting worker.
#pragma once

#include "support/comes_true.hpp"
#include "support/traffic.hpp"
#include "transports/connect/handshake.hpp"
#include "transports/tcp/join.hpp"

#include <functional>
#include <mutex>
#include <string>
#include <string_view>

namespace weft::test {

using detail::WireMessage;

/// Its calls block, and throw at the deadline.
class RawSocket {
 public:
  explicit RawSocket(const Listener& listener);
  explicit RawSocket(detail::Fd socket);

  /// Each plays one side up to the end of TLS's handshake, as a process of this user. All that follows is encrypted.
  RawSocket& open();
  RawSocket& answer();
  void secure(std::unique_ptr<detail::TlsSession> session);
  [[nodiscard]] const detail::TlsSession& session() const { return *session_; }
  [[nodiscard]] int descriptor() const { return socket_.get(); }

  /// False if the other end has gone.
  bool write(detail::Bytes bytes) const;
  bool write(std::string_view text) const { return write(std::as_bytes(std::span{text})); }
  void send(const WireMessage& message) const { write(message.bytes()); }
  template <class Message>
  void send(const Message& message) const {
    send(WireMessage::of(message));
  }
  /// Throws if the other end has gone.
  [[nodiscard]] WireMessage receive() const;
  /// All that comes until the other end closes.
  [[nodiscard]] std::string rest() const;
  /// The reason in the next message, which has to be a rejection.
  [[nodiscard]] std::string rejection() const { return receive().take<detail::Rejection>().reason.text(); }

 private:
  /// 0 at the end.
  [[nodiscard]] std::size_t read_some(std::span<std::byte> room) const;

  detail::Fd socket_;
  std::unique_ptr<detail::TlsSession> session_;
};

class RawListener {
 public:
  RawListener();
  [[nodiscard]] std::string address() const;
  [[nodiscard]] RawSocket accept() const;
  [[nodiscard]] int descriptor() const { return socket_.get(); }

 private:
  detail::Fd socket_;
};

/// A threaded side that listens, and keeps what it logs.
class Server {
 public:
  explicit Server(const Settings& settings = {});

  /// Each waits for the count to reach this, and then wants it to be exactly that.
  [[nodiscard]] ::testing::AssertionResult has_dropped(std::uint64_t strays) const;
  [[nodiscard]] ::testing::AssertionResult has_refused(std::uint64_t connections) const;
  [[nodiscard]] ::testing::AssertionResult has_logged(std::string_view words) const;
  /// A new side with these settings connects, is the next to be accepted, and messages go both ways.
  [[nodiscard]] ::testing::AssertionResult serves(const Settings& settings = {}) const;

 private:
  mutable std::mutex mutex_;
  std::string log_;

 public:
  Side side;
  Listener listener;
};

}  // namespace weft::test
