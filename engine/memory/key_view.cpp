// Copying a public entry while its owner may be reusing the slot.
#include "engine/memory/key_view.hpp"

namespace weft::detail {

KeyView KeyView::of(const PublicTable& keys, const Handle& key) noexcept {
  if (!keys.is_live(key.id())) return {};
  // Acquire: if a field already belongs to the slot's next key, the second look at the generation fails.
  constexpr auto acquire = std::memory_order_acquire;
  const PublicTable::Entry& entry = keys.entries[key.slot];
  KeyView view{.id = key.id(),
               .size = entry.size.load(acquire),
               .access = entry.access.load(acquire),
               .is_guarded = entry.is_guarded.load(acquire) != 0,
               .sharing = entry.gpu_sharing.load(acquire),
               .device = entry.gpu_device.load(acquire),
               .address = entry.address.load(acquire),
               .allocation = entry.gpu_allocation.load(acquire),
               .offset = entry.file_offset.load(acquire),
               .first_buffer = entry.gpu_first_buffer.load(acquire)};
  if (const std::uint64_t file = entry.file.load(acquire); file != 0) {
    view.sharing = Sharing::memory_file;
    view.allocation = file;
  }
  return keys.is_live(key.id()) ? view : KeyView{};
}

}  // namespace weft::detail
