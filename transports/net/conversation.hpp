// The messages of a handshake on a fresh socket, as things that a routine can await.
//
// A message is a mark, a type, a size and that many bytes. A later version may make a message longer: a reader
// ignores bytes that it does not know, and takes those that are missing as zero.
#pragma once

#include <coroutine>
#include <optional>

#include "engine/event_loop.hpp"

namespace weft::detail {

class Conversation : Immovable {
 public:
  Conversation(EventLoop& loop, Fd socket);

  [[nodiscard]] int socket() const noexcept { return socket_.get(); }
  /// What is awaited then, or later, fails. For a step that the handshake can do without.
  void give_up_at(Clock::time_point when) { loop_.set(limit_, when); }
  void never_give_up() noexcept { limit_.cancel(); }
  /// Ends the conversation, and hands the socket on.
  Fd release();

  /// Handshake messages are small and few, so the socket always has room.
  template <class Message>
  void send(const Message& message) {
    send(Message::type, bytes_of(message));
  }

  class Awaiter {
   public:
    Awaiter(Conversation& conversation, bool (Conversation::*is_done)()) : conversation_(conversation) {
      conversation.is_done_ = is_done;
    }
    [[nodiscard]] bool await_ready() const {
      return conversation_.failure_ || (conversation_.*conversation_.is_done_)();
    }
    void await_suspend(std::coroutine_handle<> routine) const noexcept { conversation_.routine_ = routine; }
    void await_resume() const {
      if (conversation_.failure_) conversation_.failure_.raise();
    }

   private:
    Conversation& conversation_;
  };

  /// For a socket from `start_connect`.
  Awaiter connected() { return {*this, &Conversation::is_connected}; }
  /// For any descriptor: until it is readable.
  Awaiter readable() { return {*this, &Conversation::is_readable}; }
  /// Reads the next message, and not a byte more.
  Awaiter next() {
    received_ = 0;
    return {*this, &Conversation::has_message};
  }

  template <class Message>
  [[nodiscard]] bool holds() const noexcept {
    return buffer_.head.type == Message::type;
  }
  /// The message that `next` has read. Throws if it is of another type.
  template <class Message>
  [[nodiscard]] Message take() const {
    if (!holds<Message>()) throw_out_of_turn();
    Message message;
    std::memcpy(static_cast<void*>(&message), buffer_.body.data(), sizeof message);
    return message;
  }

 private:
  struct Head {
    std::array<char, 4> mark;
    std::uint16_t type;
    std::uint16_t size;
  };
  struct Buffer {
    Head head;
    std::array<std::byte, 4096> body;
  };

  void send(std::uint16_t type, Bytes body);
  bool is_connected();
  bool is_readable();
  bool has_message();
  bool fail(Error failure);
  void on_ready();
  void on_limit();
  [[noreturn]] static void throw_out_of_turn();

  EventLoop& loop_;
  Fd socket_;
  std::optional<Watch> watch_;
  bool (Conversation::*is_done_)() = nullptr;
  std::coroutine_handle<> routine_;
  Error failure_;
  std::size_t received_ = 0;
  Timer limit_{Callback::to<&Conversation::on_limit>(this)};
  Buffer buffer_{};
};

/// Text of a fixed size, for a handshake message.
template <std::size_t Size>
struct WireText {
  std::array<char, Size> characters{};

  WireText() = default;
  WireText(std::string_view text) { text.copy(characters.data(), Size); }
  /// What a peer wrote may reach a terminal, so control characters are replaced.
  [[nodiscard]] std::string text() const {
    std::string text{characters.data(), ::strnlen(characters.data(), Size)};
    for (char& character : text) character = character >= ' ' && character <= '~' ? character : '?';
    return text;
  }
};

}  // namespace weft::detail
