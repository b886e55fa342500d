// Tag matching for one worker: the receives that wait for a message, and the messages that wait for a receive.
// Exact tags are hashed, so their cost does not grow with either queue. Only masked receives are searched in line.
#pragma once

#include "actors/tag/arrival.hpp"
#include "actors/tag/tag_queues.hpp"

namespace weft::detail {

struct Selector {
  std::uint64_t tag = 0;
  std::uint64_t mask = 0;
  Peer* source = nullptr;  ///< Null: any.

  [[nodiscard]] bool is_exact() const noexcept { return mask == ~std::uint64_t{0}; }
  [[nodiscard]] bool fits(std::uint64_t other, const Peer* sender) const noexcept {
    return ((tag ^ other) & mask) == 0 && (source == nullptr || source == sender);
  }
};

/// A receive that waits in a matcher. By the time of any of these calls it has been taken out.
class Posted : public Link<Posted>, public Link<OfPeer> {
 public:
  /// A whole message, in the lane's memory. False if it needs an `Arrival` instead.
  virtual bool deliver(Peer& /*source*/, std::uint64_t /*tag*/, Bytes /*payload*/) { return false; }
  virtual void take(Arrival& arrival) = 0;
  /// No message can come any more.
  virtual void give_up(const Error& cause) = 0;

  void unpost() noexcept {
    Link<Posted>::unlink();
    Link<OfPeer>::unlink();
  }

  Selector selector;
  std::uint64_t order = 0;

 protected:
  ~Posted() = default;
};

class Matcher : Immovable {
 public:
  /// Takes out the earliest receive that fits, if there is one.
  Posted* take_receive(std::uint64_t tag, const Peer* source) noexcept {
    Posted* best = from_any_.first(tag, nullptr);
    Posted* other = from_one_.first(tag, source);
    if (other != nullptr && (best == nullptr || other->order < best->order)) best = other;
    for (Posted& masked : masked_) {
      if (best != nullptr && best->order < masked.order) break;
      if (masked.selector.fits(tag, source)) best = &masked;
    }
    if (best == nullptr) return nullptr;
    best->unpost();
    ++matches_;
    return best;
  }

  /// The earliest message that fits, if there is one. It stays.
  Arrival* find_arrival(const Selector& selector) noexcept { return unexpected_.empty() ? nullptr : search(selector); }
  Arrival* take_arrival(const Selector& selector) noexcept {
    Arrival* arrival = find_arrival(selector);
    if (arrival == nullptr) return nullptr;
    arrival->dequeue();
    ++matches_;
    return arrival;
  }

  /// Gives a receive its place in the order. `post` may follow, also once more after a match that came to nothing.
  void number(Posted& receive) noexcept { receive.order = ++next_order_; }
  void post(Posted& receive) {
    const Selector& selector = receive.selector;
    auto& table = selector.source == nullptr ? from_any_ : from_one_;
    insert_in_order(selector.is_exact() ? table.queue(selector.tag, selector.source) : masked_, receive);
  }

  /// Hands a message to the receive that fits, or keeps it. One that comes back from a receive regains its place.
  void offer(Arrival& arrival);
  /// Takes out every receive.
  void take_all(List<Posted>& all) noexcept;

  /// Counts the matches, so that a receive can tell whether another has been served since its own.
  [[nodiscard]] std::uint64_t matches() const noexcept { return matches_; }

 private:
  /// New items belong at the back. One that returns belongs at or near the front.
  template <class Queue, class Item>
  static void insert_in_order(Queue& queue, Item& item) noexcept {
    auto place = queue.end();
    if (!queue.empty() && queue.back().order > item.order) [[unlikely]] {
      for (place = queue.begin(); place->order < item.order;) ++place;
    }
    queue.insert(place, item);
  }
  Arrival* search(const Selector& selector) noexcept;

  TagQueues<Posted, Posted> from_any_;
  TagQueues<Posted, Posted> from_one_;
  List<Posted> masked_;
  List<Arrival, InOrder> unexpected_;
  std::uint64_t next_order_ = 0;
  std::uint64_t matches_ = 0;
  TagQueues<Arrival, WithTag> by_tag_;
  TagQueues<Arrival, WithTagAndSource> by_tag_and_source_;
};

}  // namespace weft::detail
