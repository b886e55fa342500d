// How the blocks of a grid find out which of them is the last to finish a call, without waiting for each other.
// Not part of the API.
#pragma once

#include <weft/device/atomics.hpp>

#include <type_traits>

namespace weft::device::detail {

template <class Group>
inline constexpr bool spans_grid = std::remove_reference_t<Group>::spans_grid;

/// A slot holds the tag of the call that uses it, whether a block has failed, and how many have arrived. 0 is free.
class Arrival {
 public:
  static constexpr std::uint32_t slots = 1024;

  struct Outcome {
    Status status;    ///< This block's.
    bool is_to_sign;  ///< This block is the last, and none has failed.
  };

  /// Every thread calls it, so that all keep count.
  template <class Grid>
  WEFT_DEVICE static std::uint64_t next_tag(Grid& grid) {
    return std::uint64_t{1} << 63U | (grid.launch() & 0x7fffU) << 48U |
           std::uint64_t{grid.next_call() & 0xffffffU} << 24U;
  }

  WEFT_DEVICE Arrival(std::uint64_t* table, std::uint64_t tag)
      : slot_(table + ((tag >> 24U) + 389 * (tag >> 48U)) % slots), tag_(tag) {}

  /// One thread of each block calls it, after the block's work. `scope` is how far that work must be seen.
  [[nodiscard]] WEFT_DEVICE Outcome arrive(Status status, std::uint32_t blocks, Scope scope,
                                           std::uint64_t limit_ns) const {
    // Relaxed: the additions below order the blocks' work. Once the slot has this tag, it keeps it for this block.
    for (TimedBackoff patience{limit_ns}; !holds_tag(load_relaxed(slot_));) {
      if (compare_swap(slot_, 0, tag_) != 0 && (status != Status::ok || !patience.wait()))
        return {status != Status::ok ? status : Status::timed_out, false};
    }
    for (std::uint64_t seen = 0; status != Status::ok && (seen & has_failed) == 0; seen = load_relaxed(slot_)) {
      if (seen != 0) compare_swap(slot_, seen, seen | has_failed);
    }
    // The last block acquires what all the others have released.
    const std::uint64_t before = add_acquire_release(slot_, 1, scope);
    const bool is_last = (before & (has_failed - 1)) + 1 == blocks;
    const bool is_whole = (before & has_failed) == 0;
    if (is_last && !is_whole) leave();
    return {status, is_last && is_whole};
  }
  /// For the block that signs, when it has.
  WEFT_DEVICE void leave() const { store_release(slot_, 0, Scope::gpu); }
  /// For a block that has arrived: whether all have. Acquire: pairs with `leave`.
  [[nodiscard]] WEFT_DEVICE bool is_over() const { return !holds_tag(load_acquire(slot_)); }

  static constexpr std::uint32_t max_blocks = (1U << 23U) - 1;

 private:
  static constexpr std::uint64_t has_failed = max_blocks + 1;
  [[nodiscard]] WEFT_DEVICE bool holds_tag(std::uint64_t word) const { return (word ^ tag_) >> 24U == 0; }

  std::uint64_t* slot_;
  std::uint64_t tag_;
};

}  // namespace weft::device::detail
