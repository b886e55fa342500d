// Copying a public entry while its owner may be reusing the slot.
#include "engine/memory/key_view.hpp"

namespace weft::detail {

using ViewWords = std::array<std::uint64_t, 8>;

KeyView KeyView::of(const PublicTable& keys, const Handle& key) noexcept {
  if (!keys.is_live(key.id())) return {};
  ViewWords words{key.id()};
  // Acquire: if a word already belongs to the slot's next key, the second look at the generation fails.
  for (std::size_t at = 2; auto& word : keys.entries[key.slot].view) words[at++] = word.load(std::memory_order_acquire);
  return keys.is_live(key.id()) ? std::bit_cast<KeyView>(words) : KeyView{};
}

void KeyView::publish(PublicTable& keys, const Handle& key) const noexcept {
  const auto words = std::bit_cast<ViewWords>(*this);
  // Release: a reader that sees a new word also sees the old generation gone, and one that sees the new generation
  // sees all the words.
  for (std::size_t at = 2; auto& word : keys.entries[key.slot].view) word.store(words[at++], std::memory_order_release);
  keys.entries[key.slot].generation.store(key.generation, std::memory_order_release);
}

}  // namespace weft::detail
