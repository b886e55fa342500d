// A hash table of first-in, first-out queues, one for each tag and source.
#pragma once

#include <bit>

#include "engine/containers.hpp"

namespace weft::detail {

class Peer;

/// An item leaves by unlinking itself. An emptied queue keeps its slot until the table is rebuilt, so that a tag
/// which is used over and over costs one probe and no bookkeeping.
template <class T, class Tag>
class TagQueues {
 public:
  using Queue = List<T, Tag>;

  /// The first item, or null.
  T* first(std::uint64_t tag, const Peer* source) noexcept {
    if (used_ == 0) return nullptr;
    Queue& queue = find(tag, source).queue;
    return queue.empty() ? nullptr : &queue.front();
  }

  /// Good until the next call.
  Queue& queue(std::uint64_t tag, const Peer* source) {
    if (2 * used_ >= slots_.size()) [[unlikely]]
      rebuild();
    return claim(tag, source).queue;
  }

  /// Moves every item to `all`.
  void take_all(Queue& all) noexcept {
    for (Slot& slot : slots_) all.splice(all.end(), slot.queue);
  }

 private:
  struct Slot {
    std::uint64_t tag = 0;
    const Peer* source = nullptr;
    bool is_used = false;
    Queue queue;
  };

  Slot& find(std::uint64_t tag, const Peer* source) noexcept {
    // The folded product mixes every bit of the tag into the low ones, wherever users put their fields.
    __extension__ using Wide = unsigned __int128;
    const Wide product = Wide{tag ^ (reinterpret_cast<std::uintptr_t>(source) << 17U)} * 0x9e3779b97f4a7c15U;
    const std::uint64_t mixed =
        (static_cast<std::uint64_t>(product >> 64U) ^ static_cast<std::uint64_t>(product)) * 0xd6e8feb86659fd93U;
    for (std::size_t index = mixed >> shift_;; index = (index + 1) & (slots_.size() - 1)) {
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
    for (Slot& slot : old) {
      if (!slot.queue.empty()) claim(slot.tag, slot.source).queue.swap(slot.queue);
    }
  }

  PoolVector<Slot> slots_;
  std::size_t used_ = 0;
  unsigned shift_ = 0;
};

}  // namespace weft::detail
