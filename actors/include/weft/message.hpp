// What arrives at a worker, and how a receive chooses among it.
#pragma once

#include <weft/endpoint.hpp>
#include <weft/when_all.hpp>

#include <cstring>
#include <span>
#include <string_view>

namespace weft {
namespace detail {
struct InboundMessage;
}

/// Which messages a receive takes: `Tag{7}`, `Match{Tag{0x700}, 0xf00}`, `Match::any().from(peer)`.
struct Match {
  static constexpr std::uint64_t all_bits = ~std::uint64_t{0};

  /// Only the bits set in `mask` are compared.
  Match(Tag wanted, std::uint64_t compared = all_bits) : tag(wanted), mask(compared) {}
  static Match any() { return {Tag{}, 0}; }
  [[nodiscard]] Match from(Endpoint peer) const {
    Match narrowed = *this;
    narrowed.source = std::move(peer);
    return narrowed;
  }

  Tag tag;
  std::uint64_t mask;
  Endpoint source;  ///< Empty: any source.
};

/// Describes a tagged message. Its `source` is a handle like any other.
struct Message {
  Endpoint source;
  Tag tag;
  std::size_t size = 0;
};

/// A message in memory that Weft allocated for it. Copies share the bytes.
struct OwnedMessage : Message {
  std::span<std::byte> bytes;
  detail::Ref<detail::Counted> detail_owner;  ///< Keeps `bytes` alive. Not part of the API.
};

/// A message that no other receive can match any more. Pass it to `Worker::receive`; dropping it discards the message.
class Claim {
 public:
  Claim() = default;
  Claim(Claim&& other) noexcept
      : message_(std::move(other.message_)), arrival_(std::exchange(other.arrival_, nullptr)) {}
  Claim& operator=(Claim&& other) noexcept;
  ~Claim();

  /// For an active message, the tag is its id.
  [[nodiscard]] const Message& message() const noexcept { return message_; }

 private:
  friend detail::Internals;
  Message message_;
  detail::InboundMessage* arrival_ = nullptr;
};

/// What a handler is given. The bytes are valid until it returns, and have no particular alignment.
struct ActiveMessage {
  Endpoint source;
  std::span<const std::byte> header;
  std::span<const std::byte> payload;
};

/// From a peer's `Signal::note`. Its bytes last as long as it does.
class Note {
 public:
  Endpoint source;

  [[nodiscard]] std::span<const std::byte> bytes() const noexcept { return note_.bytes(); }
  /// The number given to `Signal::note(id)`.
  [[nodiscard]] std::uint64_t id() const noexcept {
    std::uint64_t id = 0;
    std::memcpy(&id, bytes().data(), std::min(bytes().size(), sizeof id));
    return id;
  }

 private:
  friend detail::Internals;
  detail::NoteBytes note_;
};

template <>
inline constexpr bool detail::is_inert<Message> = true;
template <>
inline constexpr bool detail::is_inert<OwnedMessage> = true;
template <>
inline constexpr bool detail::is_inert<Note> = true;

}  // namespace weft
