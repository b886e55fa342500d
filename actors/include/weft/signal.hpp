// What a put or a read tells the peer once its data has moved.
#pragma once

#include <weft/buffer.hpp>

#include <array>
#include <cstdint>

namespace weft {

/// Takes effect once, after all the data of its operation and of the earlier puts and reads on that endpoint.
/// It never takes effect if its own data fails to move.
class Signal {
 public:
  static constexpr std::size_t max_note_size = 32;

  /// No signal.
  Signal() = default;

  /// Adds to an aligned 8-byte counter at the peer, which waits with `Worker::wait_counter`.
  static Signal add(RemoteSlice counter, std::uint64_t amount = 1);
  /// Hands the peer's `Worker::next_note` a number, such as a request id.
  static Signal note(std::uint64_t id);
  /// Hands it up to `max_note_size` bytes, which are copied now.
  static Signal note(ConstBuffer bytes);

 private:
  friend detail::Internals;
  enum class Kind : std::uint8_t { none, add, note };
  Kind kind_ = Kind::none;
  RemoteSlice counter_;
  std::uint64_t number_ = 0;  // The amount to add, or the note's size.
  std::array<std::byte, max_note_size> note_{};
};

}  // namespace weft
