// Reading the public half of a key table, as a peer on the same host does before it copies by itself. Every such reader
// checks a key's rights and range here.
#pragma once

#include "engine/memory/key_table.hpp"

namespace weft::detail {

/// A consistent copy of one public entry. The key may be withdrawn at any time after it was taken, so a copy through
/// the view needs `PublicTable::is_live` too.
struct KeyView {
  /// An empty view, which refuses everything, if the key is not live.
  static KeyView of(const PublicTable& keys, const Handle& key) noexcept;

  /// Why the key does not give `wanted` access to these bytes, or `Refusal::none`.
  [[nodiscard]] Refusal check(Access wanted, std::uint64_t first, std::uint64_t length) const noexcept {
    if (id == 0) return Refusal::gone;
    if (!allows(access, wanted)) return Refusal::denied;
    return fits(first, length, size) ? Refusal::none : Refusal::out_of_bounds;
  }
  /// Where these bytes are mapped in this process. Null if they are not, or if `check` refuses them.
  [[nodiscard]] std::byte* resolve(Access wanted, std::uint64_t first, std::uint64_t length) const noexcept {
    return mapped != nullptr && check(wanted, first, length) == Refusal::none ? mapped + first : nullptr;
  }
  /// Sets `mapped`, given this process's mapping of `allocation`. False if the entry, which the peer wrote, claims
  /// bytes outside that mapping.
  [[nodiscard]] bool map(std::span<std::byte> mapping) noexcept {
    if (!fits(offset, size, mapping.size())) return false;
    mapped = mapping.data() + offset;
    return true;
  }
  /// The id of the memory file that holds the bytes, or 0.
  [[nodiscard]] std::uint64_t file() const noexcept { return sharing == Sharing::memory_file ? allocation : 0; }

  std::uint64_t id = 0;  ///< `Handle::id` of the key.
  std::uint64_t size = 0;
  std::byte* mapped = nullptr;
  Access access = Access::none;
  bool is_guarded = false;  ///< As in `Exposure`.
  Sharing sharing = Sharing::other;
  std::uint8_t device = 0;
  std::uint64_t address = 0;       ///< In the owner's process.
  std::uint64_t allocation = 0;    ///< The id of a GPU allocation or of a memory file. 0 for other host memory.
  std::uint64_t offset = 0;        ///< In that allocation.
  std::uint64_t first_buffer = 0;  ///< As in `GpuAllocation`.
};

}  // namespace weft::detail
