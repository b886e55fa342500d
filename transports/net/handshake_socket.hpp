// A socket during its handshake: a coroutine sends whole messages on it, and awaits the peer's.
#pragma once

#include <coroutine>
#include <optional>

#include "engine/runtime/event_loop.hpp"
#include "transports/net/auth.hpp"

namespace weft::detail {

class HandshakeSocket : Immovable {
 public:
  HandshakeSocket(EventLoop& loop, Fd socket);

  [[nodiscard]] int socket() const noexcept { return socket_.get(); }
  /// Makes every wait fail from `when` on. It bounds a step that the handshake can do without.
  void set_deadline(Clock::time_point when) { loop_.set(deadline_, when); }
  void clear_deadline() noexcept { deadline_.cancel(); }
  /// Ends the handshake, and hands the socket over.
  Fd release();

  /// Handshake messages are small and few, so the socket always has room.
  void send(const WireMessage& message);
  template <class Message>
  void send(const Message& message) {
    send(WireMessage::of(message));
  }
  /// From here on, sent messages are signed and received ones are verified.
  void enable_signing(Party me, const SessionKey& session) { signer_.emplace(me, session); }
  /// Whether the other end has hung up, or sent something that is no message.
  [[nodiscard]] bool is_broken() const noexcept { return static_cast<bool>(failure_); }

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
  /// Reads the next message, and not a byte more.
  Awaiter next() {
    message_ = {};
    return {*this, &HandshakeSocket::has_message};
  }

  /// The message that `next` has read.
  [[nodiscard]] const WireMessage& message() const noexcept { return message_; }

 private:
  bool is_connected();
  bool is_readable();
  bool has_message();
  bool read_message();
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
  std::optional<MessageSigner> signer_;
};

}  // namespace weft::detail
