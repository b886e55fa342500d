// What Weft's own kernels are given. Each takes one of these by value, and is found in the module by its `name`.
#pragma once

#include <weft/device/handles.hpp>

namespace weft::detail::kernels {

inline constexpr std::uint32_t copy_threads = 256;
/// A block moves about this much at a time, and no single item is larger.
inline constexpr std::uint32_t tile_size = 32768;

/// In pinned memory.
struct Item {
  std::byte* to;
  const std::byte* from;
  std::uint64_t size;
};

/// In GPU memory, one for each stream, and 0 between kernels.
struct BlockCounts {
  std::uint32_t finished_blocks;
  std::uint32_t taken_batches;
  std::uint32_t verdict;  ///< What the first block has found out about a veto.
};

/// The last block to finish stores `count` in `line`. That is sooner than a separate mark in the stream could.
struct Mark {
  BlockCounts* counts;
  std::uint64_t* line;
  std::uint64_t count;
  /// Unless these are null, the kernel first stores `count` in `begun`, and copies nothing if `veto` has reached it.
  std::uint64_t* begun;
  const std::uint64_t* veto;
};

struct CopyList {
  static constexpr const char* name = "weft_copy_list";
  static constexpr std::uint32_t threads = copy_threads;
  const Item* items;  ///< If null, the items are the parts of `whole`, and nothing is read over the bus.
  Item whole;
  std::uint64_t count;
  std::uint32_t part_size;  ///< At most `tile_size`.
  std::uint32_t per_block;  ///< At most `copy_threads`.
  Mark mark;

  [[nodiscard]] WEFT_DEVICE Item item(std::uint64_t index) const {
    if (items != nullptr) return items[index];
    const std::uint64_t at = index * part_size;
    return {whole.to + at, whole.from + at, whole.size - at < part_size ? whole.size - at : part_size};
  }
};

/// One thread. It stores `launch` in `started`, in pinned memory, and then drains the inbox.
struct Drain {
  static constexpr const char* name = "weft_drain";
  device::detail::Inbox inbox;
  std::uint64_t* started;
  std::uint64_t launch;
};

/// One thread, which calls `device::wait`.
struct Wait {
  static constexpr const char* name = "weft_wait";
  device::Counters counters;
  std::uint64_t target;
  std::uint64_t limit_ns;
  device::Status* status;  ///< May be null.
  std::uint32_t index;
};

}  // namespace weft::detail::kernels
