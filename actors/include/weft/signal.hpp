// What a put or a read tells the peer once its data has moved.
#pragma once

#include <weft/buffer.hpp>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace weft {
namespace detail {

/// The bytes of a note. A short one lies inside, and the copies of a longer one share one block.
class NoteBytes {
 public:
  static constexpr std::size_t inline_size = 32;

  NoteBytes() = default;
  explicit NoteBytes(std::span<const std::byte> content) {
    if (content.size() > inline_size) {
      shared_ = Ref{new Shared{content}};
    } else {
      inline_used_ = static_cast<std::uint8_t>(content.size());
      std::ranges::copy(content, inline_.begin());
    }
  }

  [[nodiscard]] std::span<const std::byte> bytes() const noexcept {
    if (shared_) return shared_->bytes;
    return {inline_.data(), inline_used_};
  }

 private:
  struct Shared final : Counted {
    explicit Shared(std::span<const std::byte> content) : bytes(content.begin(), content.end()) {}
    std::vector<std::byte, PoolAllocator<std::byte>> bytes;
  };

  Ref<Shared> shared_;
  std::array<std::byte, inline_size> inline_{};
  std::uint8_t inline_used_ = 0;
};

}  // namespace detail

/// Takes effect once, after all the data of its operation. If the operation fails it never does, unless the error
/// `is_outcome_unknown`.
///
/// A note waits for nothing else. A counter also waits for the earlier puts and reads on that endpoint. So does a bare
/// note, one on an operation of no bytes, which fails if one of those has failed without the caller knowing.
class Signal {
 public:
  static constexpr std::size_t max_note_size = 65'536;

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
  detail::NoteBytes note_;
};

}  // namespace weft
