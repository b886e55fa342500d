// A hash table of first-in, first-out queues, one for each tag and source.
#pragma once

#include <bit>

#include "engine/containers.hpp"

namespace weft::detail {

class Peer;

/// An item leaves by unlinking itself. An emptied queue keeps its slot until the table is rebuilt, so that a tag
/// which is used over and over costs one comparison and no bookkeeping.
template <class T, class Tag>
class TagQueues {
 public:
  using Queue = List<T, Tag>;

  /// The first item, or null.
  T* first(std::uint64_t tag, const Peer* source) noexcept {
    if (last_ == nullptr) return nullptr;
    Queue& queue = (is_last(tag, source) ? *last_ : find(tag, source)).queue;
    return queue.empty() ? nullptr : &queue.front();
  }

  /// Good until the next call.
  Queue& queue(std::uint64_t tag, const Peer* source) {
    if (last_ == nullptr || !is_last(tag, source)) remember(tag, source);
    return last_->queue;
  }

  template <class Visit>
  void for_each(Visit visit) {
    for (Slot& slot : slots_) visit(slot.queue);
  }

 private:
  struct Slot {
    std::uint64_t tag = 0;
    const Peer* source = nullptr;
    bool is_used = false;
    Queue queue;
  };

  [[nodiscard]] bool is_last(std::uint64_t tag, const Peer* source) const noexcept {
    return last_->tag == tag && last_->source == source;
  }
  [[gnu::noinline]] void remember(std::uint64_t tag, const Peer* source) {
    if (used_ == most_used_) [[unlikely]]
      rebuild();
    last_ = &claim(tag, source);
  }

  Slot& find(std::uint64_t tag, const Peer* source) noexcept {
    // The product's top bits depend on every bit of the tag, wherever users put their fields.
    const std::uint64_t mixed =
        (tag ^ (tag >> 29U) ^ (reinterpret_cast<std::uintptr_t>(source) << 11U)) * 0x9e3779b97f4a7c15U;
    for (std::size_t index = mixed >> shift_;; index = (index + 1) & (~std::size_t{0} >> shift_)) {
      Slot& slot = slots_[index];
      if ((slot.tag == tag && slot.source == source) || !slot.is_used) return slot;
    }
  }

  Slot& claim(std::uint64_t tag, const Peer* source) noexcept {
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
  unsigned shift_ = 0;
};

}  // namespace weft::detail
