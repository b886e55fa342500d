// A hash table of first-in, first-out queues, one for each tag and mask.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>

#include "engine/support/containers.hpp"
#include "engine/support/system.hpp"

namespace weft::detail {

/// The one with the lower `order`, of two that may be null.
template <class T>
T* earlier(T* one, T* other) noexcept {
  return one == nullptr || (other != nullptr && other->order < one->order) ? other : one;
}

/// New items belong at the back. One that returns usually belongs near one end, so both are searched.
template <class Queue, class Item>
void insert_in_order(Queue& queue, Item& item) noexcept {
  auto place = queue.end();
  if (!is_empty(queue) && queue.back().order > item.order) [[unlikely]] {
    auto from_front = queue.begin();
    while (from_front->order < item.order && std::prev(place)->order > item.order) {
      ++from_front;
      --place;
    }
    if (from_front->order > item.order) place = from_front;
  }
  queue.insert(place, item);
}

/// An item leaves by unlinking itself. An emptied queue stays for a while, so that a tag which is used over and over
/// costs one comparison and no bookkeeping.
template <class T, class Tag>
class TagQueues {
 public:
  using Queue = List<T, Tag>;

  /// The first item, or null.
  T* first(std::uint64_t tag, std::uint64_t mask) noexcept {
    Queue* found = is_last({tag, mask}) ? &last_->second : find({tag, mask});
    return found == nullptr || is_empty(*found) ? nullptr : &found->front();
  }

  /// Finds or adds a queue. The reference lasts until the next call.
  Queue& queue(std::uint64_t tag, std::uint64_t mask) {
    if (!is_last({tag, mask})) remember({tag, mask});
    return last_->second;
  }

  void move_all_to(Queue& all) noexcept {
    for (Entry& entry : queues_) all.splice(all.end(), entry.second);
  }

  /// Gives the table's memory back. All the queues must be empty.
  void shrink() noexcept {
    last_ = nullptr;
    sweep_at_ = first_sweep;
    queues_.clear();
    queues_.rehash(0);
  }

 private:
  static constexpr std::size_t first_sweep = 32;
  using Key = std::pair<std::uint64_t, std::uint64_t>;
  using Entry = std::pair<const Key, Queue>;
  struct Hash {
    /// Peers choose the tags, and could make them all collide, but not under a seed that they do not know.
    std::uint64_t seed = random_value<std::uint64_t>();
    std::size_t operator()(const Key& key) const noexcept { return key.first ^ seed ^ (key.second * seed); }
  };

  [[nodiscard]] bool is_last(const Key& key) const noexcept { return last_ != nullptr && last_->first == key; }
  [[gnu::noinline]] Queue* find(Key key) noexcept {
    const auto found = queues_.find(key);
    return found != queues_.end() ? &found->second : nullptr;
  }
  [[gnu::noinline]] void remember(Key key) {
    last_ = nullptr;
    if (queues_.size() >= sweep_at_) [[unlikely]] {
      erase_if(queues_, [](const Entry& entry) { return is_empty(entry.second); });
      sweep_at_ = std::max(2 * queues_.size(), queues_.bucket_count() / 2);
    }
    last_ = &*queues_.try_emplace(key).first;
  }

  Entry* last_ = nullptr;  // Where the last item went.
  std::size_t sweep_at_ = first_sweep;
  boost::unordered_flat_map<Key, Queue, Hash, std::equal_to<>, PoolAllocator<Entry>> queues_;
};

}  // namespace weft::detail
