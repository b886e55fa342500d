// A hash table of first-in, first-out queues, one for each tag and source.
#pragma once

#include <bit>

#include "engine/support/containers.hpp"
#include "engine/support/system.hpp"

namespace weft::detail {

class Inbox;

/// An item leaves by unlinking itself. An emptied queue keeps its slot until the table is rebuilt, so that a tag
/// which is used over and over costs one comparison and no bookkeeping.
template <class T, class Tag>
class TagQueues {
 public:
  using Queue = List<T, Tag>;

  /// The first item, or null.
  T* first(std::uint64_t tag, const Inbox* source) noexcept {
    if (last_ == nullptr) return nullptr;
    Queue& queue = (is_last(tag, source) ? *last_ : find(tag, source)).queue;
    return is_empty(queue) ? nullptr : &queue.front();
  }

  /// Finds or adds a queue. The reference lasts until the next call.
  Queue& queue(std::uint64_t tag, const Inbox* source) {
    if (last_ == nullptr || !is_last(tag, source)) remember(tag, source);
    return last_->queue;
  }

  template <class Visit>
  void for_each(Visit visit) {
    for (Slot& slot : slots_) visit(slot.queue);
  }

 private:
  /// A probe this long does not happen by chance in a table that is at most half full.
  static constexpr std::size_t longest_probe = 256;

  struct Slot {
    std::uint64_t tag = 0;
    const Inbox* source = nullptr;
    bool is_used = false;
    Queue queue;
  };

  [[nodiscard]] bool is_last(std::uint64_t tag, const Inbox* source) const noexcept {
    return last_->tag == tag && last_->source == source;
  }
  [[gnu::noinline]] void remember(std::uint64_t tag, const Inbox* source) {
    if (used_ == most_used_) [[unlikely]]
      rebuild();
    last_ = &claim(tag, source);
    // Peers choose the tags, and could make them all collide, but not under a factor that they do not know.
    if (((static_cast<std::size_t>(last_ - slots_.data()) - home(tag, source)) & mask()) <= longest_probe) [[likely]]
      return;
    factor_ = random_value<std::uint64_t>() | 1U;
    rebuild();
    last_ = &claim(tag, source);
  }

  [[nodiscard]] std::size_t mask() const noexcept { return ~std::size_t{0} >> shift_; }
  [[nodiscard]] std::size_t home(std::uint64_t tag, const Inbox* source) const noexcept {
    // The product's top bits depend on every bit of the tag, wherever users put their fields.
    return (tag ^ (tag >> 29U) ^ (reinterpret_cast<std::uintptr_t>(source) << 11U)) * factor_ >> shift_;
  }

  Slot& find(std::uint64_t tag, const Inbox* source) noexcept {
    for (std::size_t index = home(tag, source);; index = (index + 1) & mask()) {
      Slot& slot = slots_[index];
      if ((slot.tag == tag && slot.source == source) || !slot.is_used) return slot;
    }
  }

  Slot& claim(std::uint64_t tag, const Inbox* source) noexcept {
    Slot& slot = find(tag, source);
    if (!slot.is_used) {
      slot.tag = tag;
      slot.source = source;
      slot.is_used = true;
      ++used_;
    }
    return slot;
  }

  [[gnu::noinline]] void rebuild() {
    std::size_t live = 0;
    for (const Slot& slot : slots_) live += slot.queue.empty() ? 0 : 1;
    PoolVector<Slot> old(std::bit_ceil(std::max<std::size_t>(64, 4 * live)));
    old.swap(slots_);
    shift_ = static_cast<unsigned>(std::countl_zero(slots_.size() - 1));
    used_ = 0;
    most_used_ = slots_.size() / 2;
    for (Slot& slot : old) {
      if (!slot.queue.empty()) claim(slot.tag, slot.source).queue.swap(slot.queue);
    }
  }

  Slot* last_ = nullptr;  // Where the last item went.
  PoolVector<Slot> slots_;
  std::size_t used_ = 0;
  std::size_t most_used_ = 0;
  std::uint64_t factor_ = 0x9e3779b97f4a7c15U;
  unsigned shift_ = 0;
};

}  // namespace weft::detail
