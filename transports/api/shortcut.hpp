// Mapped memory that a lane has just copied to or from. The next small copy there needs no call into the lane.
#pragma once

#include "engine/support/copy.hpp"
#include "transports/api/chunk.hpp"

namespace weft::detail {

/// Keeps the loads of a copy ahead of the check that follows it.
inline void finish_reading() noexcept {
#ifndef WEFT_THREAD_SANITIZER
  std::atomic_thread_fence(std::memory_order_acquire);
#endif
}

/// Only for a key whose use need not be announced.
struct Shortcut {
  static constexpr std::uint64_t largest_copy = 2 * kib;

  /// As `Lane::copy_now`.
  [[gnu::always_inline]] bool try_copy(Direction direction, const Handle& key, const Segment& segment) noexcept {
    if (key.id() != id) return false;
    --copies_left;
    if (copies_left < 0 || segment.size > largest_copy || !allows(access, access_for(direction)) ||
        !fits(segment.offset, segment.size, size) || !is_open(key)) [[unlikely]] {
      return false;
    }
    if (direction == Direction::write) {
      copy_payload(mapped + segment.offset, segment.local, segment.size);
      return true;
    }
    copy_payload(segment.local, mapped + segment.offset, segment.size);
    finish_reading();
    return is_open(key);
  }

  // Sequentially consistent, as the lane's own check is.
  [[nodiscard]] bool is_open(const Handle& key) const noexcept {
    return *generation == key.generation && *is_closed == 0;
  }

  std::uint64_t id = 0;
  std::int64_t copies_left = 0;  ///< Until the lane wants to look whether the peer lives. 0 closes the shortcut.
  std::byte* mapped = nullptr;
  std::uint64_t size = 0;
  Access access = Access::none;
  const std::atomic<std::uint32_t>* generation = nullptr;  ///< Of the key, in the peer's table.
  const std::atomic<std::uint8_t>* is_closed = nullptr;
};

}  // namespace weft::detail
