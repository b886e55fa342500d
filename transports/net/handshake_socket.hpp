// A socket during its handshake: a coroutine sends whole messages on it, and awaits the peer's.
#pragma once

#include <coroutine>
#include <optional>

#include "engine/runtime/event_loop.hpp"
#include "transports/net/message.hpp"
#include "transports/tls/session.hpp"

namespace weft::detail {

/// A socket whose handshake is over.
struct SecuredSocket {
  Fd socket;
  std::unique_ptr<TlsSession> session{};  ///< Null if what follows is not encrypted.
};

class HandshakeSocket final : TlsSession::Wire, Immovable {
 public:
  HandshakeSocket(EventLoop& loop, Fd socket);

  [[nodiscard]] int socket() const noexcept { return socket_.get(); }
  /// Makes every wait fail from `when` on. It bounds a step that the handshake can do without.
  void set_deadline(Clock::time_point when) { loop_.set(deadline_, when); }
  void clear_deadline() noexcept { deadline_.cancel(); }
  /// Ends the handshake, and hands the socket over.
  SecuredSocket release();

  /// Handshake messages are small and few, so the socket always has room.
  void send(const WireMessage& message);
  template <class Message>
  void send(const Message& message) {
    send(WireMessage::of(message));
  }
  /// Whether the other end has hung up, or sent something that is no message.
  [[nodiscard]] bool is_broken() const noexcept { return failure_ && state_ != State::tls_failed; }
  [[nodiscard]] bool has_hung_up() const noexcept;
  /// After `readable`: whether the input starts as a message in clear does, and not as TLS.
  [[nodiscard]] bool is_message_next() const noexcept;
  /// After `secure`.
  [[nodiscard]] const TlsSession& session() const noexcept { return *session_; }

  class Awaiter {
   public:
    Awaiter(HandshakeSocket& socket, bool (HandshakeSocket::*is_done)()) : socket_(socket) {
      socket.is_done_ = is_done;
    }
    [[nodiscard]] bool await_ready() const { return socket_.failure_ || (socket_.*socket_.is_done_)(); }
    void await_suspend(std::coroutine_handle<> coroutine) const noexcept { socket_.coroutine_ = coroutine; }
    void await_resume() const {
      if (socket_.failure_) socket_.failure_.raise();
    }

   private:
    HandshakeSocket& socket_;
  };

  /// Waits until a socket from `start_connect` has connected.
  Awaiter connected() { return {*this, &HandshakeSocket::is_connected}; }
  /// Waits until the descriptor, which need not be a socket, is readable.
  Awaiter readable() { return {*this, &HandshakeSocket::is_readable}; }
  /// Runs the session's handshake. All later messages are encrypted.
  Awaiter secure(std::unique_ptr<TlsSession> session);
  /// Reads the next message, and not a byte more.
  Awaiter next() {
    message_ = {};
    return {*this, &HandshakeSocket::has_message};
  }

  /// The message that `next` has read.
  [[nodiscard]] const WireMessage& message() const noexcept { return message_; }

 private:
  enum class State : std::uint8_t { plain, securing, secure, tls_failed };

  bool is_connected();
  bool is_readable();
  bool is_secure() { return is_over(&HandshakeSocket::shake_hands); }
  bool has_message() { return is_over(&HandshakeSocket::read_message); }
  /// Tries a step that reads. If that neither ends nor fails, awaits more input.
  bool is_over(bool (HandshakeSocket::*step)());
  bool shake_hands();
  bool read_message();
  std::size_t pull(std::span<std::byte> room) noexcept override;
  bool push(Bytes bytes) noexcept override;
  bool fail(Error failure);
  void on_ready();
  void on_deadline();

  EventLoop& loop_;
  Fd socket_;
  std::optional<Watch> watch_;
  bool (HandshakeSocket::*is_done_)() = nullptr;
  std::coroutine_handle<> coroutine_;
  Error failure_;
  Timer deadline_{Callback::to<&HandshakeSocket::on_deadline>(this)};
  WireMessage message_;
  State state_ = State::plain;
  std::unique_ptr<TlsSession> session_;
  std::optional<int> end_;  // The `errno` value, or 0, with which the input has ended.
};

}  // namespace weft::detail
