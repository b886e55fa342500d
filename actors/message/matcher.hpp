// Tag matching for one worker: the receives that wait for a message, and the messages that wait for a receive.
// Tags are hashed, so a match costs the same at any depth. So are masked tags, for the few masks that a program uses.
#pragma once

#include <array>
#include <optional>

#include "actors/message/inbound_message.hpp"
#include "actors/message/tag_queues.hpp"

namespace weft::detail {

/// Which messages a receive takes.
struct TagFilter {
  std::uint64_t tag = 0;
  std::uint64_t mask = 0;
  Inbox* source = nullptr;  ///< Null stands for any sender.

  [[nodiscard]] bool is_exact() const noexcept { return mask == ~std::uint64_t{0}; }
  [[nodiscard]] bool fits(std::uint64_t other) const noexcept { return ((tag ^ other) & mask) == 0; }
  [[nodiscard]] bool fits(std::uint64_t other, const Inbox* sender) const noexcept {
    return fits(other) && (source == nullptr || source == sender);
  }
};

/// A receive that waits in a matcher. The matcher takes it out before it makes any of these calls.
class PostedReceive : public Link<PostedReceive> {
 public:
  /// Gives a receive that `has_buffer` a whole message, straight from the lane's memory.
  virtual void deliver(Inbox& /*source*/, std::uint64_t /*tag*/, Bytes /*payload*/) {}
  /// Gives the receive a message. False if the receive has failed instead, which leaves the message to others.
  virtual bool take(InboundMessage& message) = 0;
  /// No message can come any more.
  virtual void give_up(const Error& cause) = 0;

  TagFilter filter;
  std::uint64_t order = 0;
  bool has_buffer = false;
  std::uint8_t mask_index = 0;  ///< The matcher keeps the receive's mask group here.

 protected:
  ~PostedReceive() = default;
};

class Matcher : Immovable {
 public:
  /// The earliest receive that fits, or null. It stays posted.
  PostedReceive* find_receive(std::uint64_t tag, const Inbox* source) noexcept {
    PostedReceive* best = from_any_count_ != 0 ? from_any_.first(tag, nullptr) : nullptr;
    PostedReceive* other = from_one_count_ != 0 ? from_one_.first(tag, source) : nullptr;
    if (other != nullptr && (best == nullptr || other->order < best->order)) best = other;
    return masked_count_ == 0 ? best : earlier_masked(tag, source, best);
  }
  void take_receive(PostedReceive& receive) noexcept {
    unpost(receive);
    ++matches_;
  }
  /// Counts a message that a new receive has taken straight from its lane.
  void count_match() noexcept { ++matches_; }
  [[nodiscard]] bool has_receives() const noexcept { return (from_any_count_ | from_one_count_) != 0; }

  [[nodiscard]] bool has_messages() const noexcept { return !is_empty(unexpected_); }

  /// The earliest message that fits, or null. It stays queued.
  InboundMessage* find_message(const TagFilter& filter) { return is_empty(unexpected_) ? nullptr : search(filter); }
  InboundMessage* take_message(const TagFilter& filter) {
    InboundMessage* message = find_message(filter);
    if (message == nullptr) return nullptr;
    message->dequeue();
    ++matches_;
    return message;
  }

  /// Gives a receive its place in the order. It keeps that place if it is posted again after a withdrawn match.
  void number(PostedReceive& receive) noexcept { receive.order = ++next_order_; }
  [[gnu::always_inline]] void post(PostedReceive& receive) {
    const TagFilter& filter = receive.filter;
    auto& table = filter.source == nullptr ? from_any_ : from_one_;
    insert_in_order(filter.is_exact() ? table.queue(filter.tag, filter.source) : join_masked(receive), receive);
    ++count_for(filter);
  }

  void unpost(PostedReceive& receive) noexcept {
    receive.unlink();
    --count_for(receive.filter);
    if (!receive.filter.is_exact()) leave_masked(receive);
  }

  /// Hands a message to the receive that fits, or keeps it. One that comes back from a receive regains its place.
  void offer(InboundMessage& message);
  /// Fails the receives that name `source`, or with null all of them. It looks at every receive.
  void give_up(const Inbox* source, const Error& cause);

  /// Counts the matches, so that a receive can tell whether another has been served since its own.
  [[nodiscard]] std::uint64_t matches() const noexcept { return matches_; }

 private:
  /// The receives with one mask, by their tag's bits in it.
  struct MaskedReceives {
    std::uint64_t mask = 0;
    std::size_t count = 0;
    TagQueues<PostedReceive, PostedReceive> queues;
  };
  /// What a masked receive compares, and so how unexpected messages can be hashed for it.
  struct MaskShape {
    std::uint64_t mask;
    bool has_source;
    friend bool operator==(const MaskShape&, const MaskShape&) = default;
  };
  static constexpr std::size_t most_hashed_masks = 8;

  /// New items belong at the back. One that returns usually belongs near one end, so both are searched.
  template <class Queue, class Item>
  static void insert_in_order(Queue& queue, Item& item) noexcept {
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
  [[gnu::noinline]] InboundMessage* search(const TagFilter& filter);
  void index_by(const MaskShape& shape);
  void index(InboundMessage& message, const MaskShape& shape);
  [[gnu::noinline]] List<PostedReceive>& join_masked(PostedReceive& receive);
  void leave_masked(const PostedReceive& receive) noexcept;
  [[gnu::noinline]] PostedReceive* earlier_masked(std::uint64_t tag, const Inbox* source, PostedReceive* best) noexcept;
  std::size_t& count_for(const TagFilter& filter) noexcept {
    return filter.source == nullptr ? from_any_count_ : from_one_count_;
  }

  std::size_t from_any_count_ = 0;
  std::size_t from_one_count_ = 0;
  std::size_t masked_count_ = 0;

  TagQueues<PostedReceive, PostedReceive> from_any_;
  TagQueues<PostedReceive, PostedReceive> from_one_;
  List<InboundMessage, InOrder> unexpected_;
  std::uint64_t next_order_ = 0;
  std::uint64_t matches_ = 0;
  TagQueues<InboundMessage, WithTag> by_tag_;
  TagQueues<InboundMessage, WithTagAndSource> by_tag_and_source_;

  std::array<MaskedReceives, most_hashed_masks> masked_;
  List<PostedReceive> with_other_masks_;
  // Unexpected messages are also hashed for one shape, once linear searches have cost more than hashing would.
  std::optional<MaskShape> shape_;
  TagQueues<InboundMessage, WithMaskedTag> by_shape_;
  std::size_t last_indexed_ = 0;
  std::size_t linear_steps_ = 0;
};

}  // namespace weft::detail
