// The public half of a key table, which a peer on the same host reads before it copies by itself. Every such reader
// checks a key's rights and range here.
#pragma once

#include "engine/gpu/gpus.hpp"
#include "engine/memory/key.hpp"

namespace weft::detail {

/// Why a peer may not do what it asked. The values travel on the wire.
enum class Refusal : std::uint8_t { none, gone, denied, out_of_bounds, misaligned, freed, failed };

struct PublicTable {
  static constexpr std::uint32_t capacity = 1U << 20U;

  struct alignas(cache_line) Entry {
    std::atomic<std::uint32_t> generation;
    /// The words of a `KeyView`, from `size` on. They are valid if `generation` is the expected one both before and
    /// after reading them.
    std::array<std::atomic<std::uint64_t>, 6> view;
  };

  /// Workers that are asleep while they wait for a counter. Whoever moves a counter then rings the counter bell.
  alignas(cache_line) std::atomic<std::uint32_t> sleeping_watchers;
  std::array<Entry, capacity> entries;

  [[nodiscard]] bool is_live(std::uint64_t id) const noexcept {
    const auto slot = static_cast<std::uint32_t>(id);
    const auto generation = static_cast<std::uint32_t>(id >> 32U);
    // Sequentially consistent: with a peer's announcement before it, this is one half of the revocation handshake.
    return slot < capacity && generation % 2 == 1 && entries[slot].generation.load() == generation;
  }
};

/// A consistent copy of one public entry. The key may be withdrawn at any time after it was taken, so a copy through
/// the view needs `PublicTable::is_live` too.
struct KeyView {
  /// An empty view, which refuses everything, if the key is not live.
  static KeyView of(const PublicTable& keys, const Handle& key) noexcept;
  /// For the table's owner: makes the key live.
  void publish(PublicTable& keys, const Handle& key) const noexcept;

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
  std::byte* mapped = nullptr;
  std::uint64_t size = 0;
  Access access = Access::none;
  std::uint8_t is_guarded = 0;  ///< As in `Exposure`. Not a bool, since the peer can put any value there.
  Sharing sharing = Sharing::other;
  std::uint8_t device = 0;
  std::uint32_t unused = 0;
  std::uint64_t address = 0;       ///< In the owner's process.
  std::uint64_t allocation = 0;    ///< The id of a GPU allocation or of a memory file. 0 for other host memory.
  std::uint64_t offset = 0;        ///< In that allocation.
  std::uint64_t first_buffer = 0;  ///< As in `GpuAllocation`.
};

}  // namespace weft::detail
