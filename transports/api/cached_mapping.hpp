// The mapped memory that a lane last copied to or from. A caller makes its next small copy there inline, without a
// call into the lane.
#pragma once

#include "engine/support/copy.hpp"
#include "transports/api/chunk.hpp"

namespace weft::detail {

/// Keeps the loads of a copy ahead of the check, which follows, that their key is still live.
inline void finish_reading() noexcept {
#ifndef WEFT_THREAD_SANITIZER
  std::atomic_thread_fence(std::memory_order_acquire);
#endif
}

/// Keeps the stores of a copy into a peer's memory ahead of every later store, such as that of a flag which announces
/// them. On x86-64 it is no instruction.
inline void finish_writing() noexcept {
#ifndef WEFT_THREAD_SANITIZER
  std::atomic_thread_fence(std::memory_order_release);
#endif
}

/// For a read whose key ended before the read did: it may hold bytes that were not meant for it. Returns false.
[[gnu::cold, gnu::noinline]] inline bool wipe_late_read(std::byte* local, std::uint64_t size) noexcept {
  if (size != 0) std::memset(local, 0, size);
  return false;
}

/// A lane fills this in only for a key that is not guarded, since a copy through it is not announced to the owner.
struct CachedMapping {
  static constexpr std::uint64_t largest_copy = 2 * kib;

  /// As `DirectAccess::copy_now`.
  [[gnu::always_inline]] bool try_copy(Direction direction, const Handle& key, const Segment& segment) noexcept {
    if (key.id() != view.id) return false;
    if (--copies_left < 0 || segment.size > largest_copy ||
        view.check(access_for(direction), segment.offset, segment.size) != Refusal::none || !is_live(key))
        [[unlikely]] {
      return false;
    }
    std::byte* const remote = view.mapped + segment.offset;
    if (direction == Direction::write) {
      copy_payload(remote, segment.local, segment.size);
      finish_writing();
      return true;
    }
    copy_payload(segment.local, remote, segment.size);
    finish_reading();
    return is_live(key) || wipe_late_read(segment.local, segment.size);
  }

  // Sequentially consistent, like `PublicTable::is_live`, for which this stands in.
  [[nodiscard]] bool is_live(const Handle& key) const noexcept {
    return *generation == key.generation && *is_closed == 0;
  }

  /// How many copies may go before one has to go through the lane, which then looks whether the peer lives.
  /// Setting it to 0 disables the cache until the lane fills it again.
  std::int64_t copies_left = 0;
  const std::atomic<std::uint32_t>* generation = nullptr;  ///< Of the key, in the peer's table.
  const std::atomic<std::uint8_t>* is_closed = nullptr;    ///< Not 0 once the peer has closed the connection.
  KeyView view;
};

}  // namespace weft::detail
