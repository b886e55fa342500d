// One message of a handshake, as bytes. It knows no socket.
//
// A message is a mark, a type, a size and that many bytes. A reader ignores extra bytes and takes missing ones as
// zero, so that it can find the version in the first message of a peer with another wire format.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "engine/support/containers.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {

class WireMessage {
 public:
  static constexpr std::array<char, 4> mark{'W', 'E', 'F', 'T'};

  /// An empty one, to `append` to.
  WireMessage() = default;
  WireMessage(std::uint16_t type, Bytes body);
  template <class Message>
  static WireMessage of(const Message& message) {
    return {Message::type, bytes_of(message)};
  }

  /// How many bytes it lacks at least: 0 once it is whole.
  [[nodiscard]] std::size_t missing() const noexcept;
  /// Takes up to `missing()` bytes. Throws `Errc::protocol_error` at the first byte that no message starts with.
  void append(Bytes more);

  // The rest is for a whole message.
  [[nodiscard]] Bytes bytes() const noexcept { return bytes_; }
  [[nodiscard]] std::uint16_t type() const noexcept { return head().type; }
  [[nodiscard]] Bytes body() const noexcept { return bytes().subspan(std::min(sizeof(Head), bytes_.size())); }

  template <class Message>
  [[nodiscard]] bool holds() const noexcept {
    return type() == Message::type;
  }
  /// Throws `Errc::protocol_error` if it is of another type.
  template <class Message>
  [[nodiscard]] Message take() const {
    if (!holds<Message>()) Error{Errc::protocol_error, "the peer sent a handshake message out of turn"}.raise();
    std::array<std::byte, sizeof(Message)> padded{};
    copy_bytes(padded.data(), body().data(), std::min(padded.size(), body().size()));
    Message message;
    std::memcpy(static_cast<void*>(&message), padded.data(), sizeof message);
    return message;
  }

 private:
  struct Head {
    std::array<char, 4> mark;
    std::uint16_t type;
    std::uint16_t size;
  };
  /// Zero until all of it has come.
  [[nodiscard]] Head head() const noexcept;

  std::vector<std::byte> bytes_;
};

/// Text of a fixed size, for a handshake message.
template <std::size_t Size>
struct WireText {
  std::array<char, Size> characters{};

  WireText() = default;
  WireText(std::string_view text) { text.copy(characters.data(), Size); }
  /// What a peer wrote may reach a terminal, so control characters are replaced.
  [[nodiscard]] std::string text() const { return printable({characters.data(), ::strnlen(characters.data(), Size)}); }
};

}  // namespace weft::detail
