// The public half of a peer's key table. The whole takes 64 MiB of addresses, and slots are given out from the first
// on, so only as much is mapped as the peer's keys reach.
#pragma once

#include <mutex>

#include "engine/memory/key_view.hpp"
#include "engine/memory/mapping.hpp"

namespace weft::detail::local {

/// Any thread may call. A mapping stays for as long as this object does.
class PeerKeys : Immovable {
 public:
  /// Throws, with the reason.
  explicit PeerKeys(const Fd& file);

  /// The table, mapped at least as far as the entry with this id. Null if this process is out of addresses.
  [[nodiscard]] const PublicTable* reaching(std::uint64_t id) const noexcept {
    const auto slot = static_cast<std::uint32_t>(id);
    // A slot beyond the capacity is never looked at.
    const std::size_t step = slot < slots[0] || slot >= slots[2] ? 0 : slot < slots[1] ? 1 : 2;
    const PublicTable* table = tables_[step].load(std::memory_order_acquire);  // Acquire: pairs with `extend`.
    return table != nullptr ? table : extend(step);
  }
  [[nodiscard]] bool is_live(std::uint64_t id) const noexcept {
    const PublicTable* table = reaching(id);
    return table != nullptr && table->is_live(id);
  }
  [[nodiscard]] KeyView view_of(const Handle& key) const noexcept {
    const PublicTable* table = reaching(key.id());
    return table != nullptr ? KeyView::of(*table, key) : KeyView{};
  }
  [[nodiscard]] bool has_sleeping_watchers() const noexcept { return reaching(0)->sleeping_watchers != 0; }

 private:
  static constexpr std::array<std::uint32_t, 3> slots{4095, 65'535, PublicTable::capacity};
  static std::size_t size_at(std::size_t step) noexcept { return (slots[step] + 1) * sizeof(PublicTable::Entry); }
  [[gnu::noinline]] const PublicTable* extend(std::size_t step) const noexcept;

  mutable std::array<std::atomic<const PublicTable*>, slots.size()> tables_{};
  mutable std::mutex mutex_;
  mutable std::array<Mapping, slots.size()> mappings_;
};

}  // namespace weft::detail::local
