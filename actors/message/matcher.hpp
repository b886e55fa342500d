// Tag matching: the receives that wait for a message, and the messages that wait for a receive. Tags are hashed, with
// or without a mask, so a match costs the same at any depth.
#pragma once

#include <map>

#include "actors/message/inbound_message.hpp"
#include "actors/message/tag_queues.hpp"
#include "actors/message/untold_losses.hpp"

namespace weft::detail {

/// Which messages a receive takes.
struct TagFilter {
  std::uint64_t tag = 0;
  std::uint64_t mask = 0;
  Inbox* source = nullptr;  ///< Null stands for any sender.

  [[nodiscard]] bool is_exact() const noexcept { return mask == Match::all_bits; }
  [[nodiscard]] bool fits(std::uint64_t other) const noexcept { return ((tag ^ other) & mask) == 0; }
};

/// A receive that waits in a `MatchQueue`. It is taken out before any of these calls.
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

 protected:
  ~PostedReceive() = default;
};

/// The receives that name one source, with its messages, or the receives from any source, with all messages. So the
/// work for one peer does not grow with what waits for another.
class MatchQueue : Immovable {
 public:
  explicit MatchQueue(MatchScope scope) noexcept : scope_(static_cast<std::size_t>(scope)) {}

  [[nodiscard]] bool has_receives() const noexcept { return receive_count_ != 0; }
  /// The earliest receive that fits, or null. It stays posted.
  PostedReceive* find_receive(std::uint64_t tag) noexcept {
    if (receive_count_ == 0) return nullptr;
    PostedReceive* exact = receives_.first(tag, Match::all_bits);
    return masked_count_ == 0 ? exact : earlier_masked(tag, exact);
  }
  [[gnu::always_inline]] void post(PostedReceive& receive) {
    const TagFilter& filter = receive.filter;
    List<PostedReceive>& queue = receives_.queue(filter.tag & filter.mask, filter.mask);
    if (!filter.is_exact()) add_mask(filter.mask);
    insert_in_order(queue, receive);
    ++receive_count_;
  }
  void unpost(PostedReceive& receive) noexcept {
    receive.unlink();
    --receive_count_;
    if (!receive.filter.is_exact()) remove_mask(receive.filter.mask);
  }
  [[gnu::noinline]] void unpost_all_for(std::uint64_t tag) noexcept;
  /// Fails all the receives, in their order.
  void give_up(const Error& cause);

  [[nodiscard]] bool has_messages() const noexcept { return !is_empty(all_.places); }
  /// The earliest message that fits, or null. It stays queued.
  InboundMessage* find_message(const TagFilter& filter) noexcept { return has_messages() ? search(filter) : nullptr; }
  /// Whether a message fits that is not from `source`. It looks at each of that source's.
  [[nodiscard]] bool has_message_from_others(const TagFilter& filter, const Inbox& source) const noexcept;
  void keep(InboundMessage& message);
  /// Gives back the memory of a burst of messages, if none is left.
  void shrink() noexcept {
    if (!has_messages()) messages_.shrink();
  }

 private:
  /// The messages that are hashed by their tag's bits in one mask, in their order.
  struct Index {
    std::uint64_t mask = Match::all_bits;
    List<QueuePlace, InOrder> places;
  };

  [[gnu::noinline]] void add_mask(std::uint64_t mask);
  [[gnu::noinline]] void remove_mask(std::uint64_t mask) noexcept;
  [[gnu::noinline]] PostedReceive* earlier_masked(std::uint64_t tag, PostedReceive* best) noexcept;
  [[gnu::noinline]] InboundMessage* search(const TagFilter& filter) noexcept;
  void add(Index& index, QueuePlace& place);
  bool try_add(Index& index, InboundMessage& message) noexcept;

  std::size_t receive_count_ = 0;
  std::size_t masked_count_ = 0;
  TagQueues<PostedReceive, PostedReceive> receives_;
  Index all_;
  TagQueues<QueuePlace, WithTag> messages_;
  std::size_t scope_;
  std::map<std::uint64_t, std::size_t, std::less<>, PoolAllocator<std::pair<const std::uint64_t, std::size_t>>>
      receives_by_mask_;
  // Each has the messages that a search with its mask has passed over, so that no later search looks at them again.
  std::array<Index, 8> masked_;
};

/// Keeps one order among the receives of all queues, and among their messages.
class Matcher : Immovable {
 public:
  MatchQueue from_any{MatchScope::worker};
  /// The receives that wait for a payload, and could still take another message instead without changing any order.
  /// One leaves when a message that it fits goes to another receive.
  MatchQueue free_to_rematch{MatchScope::worker};
  UntoldLosses untold;

  /// The earliest receive that fits a message from the owner of `from_one`, or null. It stays posted.
  PostedReceive* find_receive(std::uint64_t tag, MatchQueue& from_one) noexcept {
    return earlier(from_any.find_receive(tag), from_one.find_receive(tag));
  }
  void take_receive(PostedReceive& receive, std::uint64_t tag, MatchQueue& from_one) noexcept {
    (receive.filter.source == nullptr ? from_any : from_one).unpost(receive);
    on_match(tag);
  }
  /// Gives a receive its place in the order. It keeps that place if it is posted again after a withdrawn match.
  void number(PostedReceive& receive) noexcept { receive.order = ++next_order_; }
  /// Gives a message its place, unless it has come back from a receive and has one.
  void number(InboundMessage& message) noexcept {
    if (message.order == 0) message.order = ++next_order_;
  }

  void on_match(std::uint64_t tag) noexcept {
    if (free_to_rematch.has_receives()) [[unlikely]]
      free_to_rematch.unpost_all_for(tag);
  }

 private:
  std::uint64_t next_order_ = 0;
};

}  // namespace weft::detail
