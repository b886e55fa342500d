// The slower parts of matching: unexpected messages, masks, and giving up.
#include "actors/message/matcher.hpp"

namespace weft::detail {

void MatchQueue::keep(InboundMessage& message) {
  QueuePlace& place = message.places[scope_];
  add(all_, place);
  if (&all_.places.back() == &place) return;
  // It has come back from a receive, perhaps to among the messages that a search has passed.
  for (Index& index : masked_) {
    const bool is_passed = !index.places.empty() && index.places.back().order > place.order;
    if (!is_passed || try_add(index, message)) continue;
    while (QueuePlace* stale = pop_front(index.places)) stale->Link<WithTag>::unlink();
  }
}

void MatchQueue::add(Index& index, QueuePlace& place) {
  place.order = place.message.order;
  insert_in_order(messages_.queue(place.message.tag & index.mask, index.mask), place);
  insert_in_order(index.places, place);
}

bool MatchQueue::try_add(Index& index, InboundMessage& message) noexcept try {
  std::unique_ptr<QueuePlace>& more = message.places[scope_].more;
  more = std::make_unique<QueuePlace>(message, std::move(more));
  add(index, *more);
  return true;
} catch (const std::bad_alloc&) {
  return false;  // A linear search needs no memory, and receiving is what frees some.
}

InboundMessage* MatchQueue::search(const TagFilter& filter) noexcept {
  if (QueuePlace* hashed = messages_.first(filter.tag & filter.mask, filter.mask)) return &hashed->message;
  if (filter.is_exact()) return nullptr;
  auto* index = std::ranges::find(masked_, filter.mask, &Index::mask);
  if (index == masked_.end()) index = std::ranges::find_if(masked_, [](const Index& it) { return it.places.empty(); });
  bool is_indexing = index != masked_.end();
  auto at = all_.places.begin();
  if (is_indexing) {
    index->mask = filter.mask;
    if (!index->places.empty()) at = std::next(all_.places.iterator_to(index->places.back().message.places[scope_]));
  }
  for (; at != all_.places.end(); ++at) {
    if (filter.fits(at->message.tag)) return &at->message;
    is_indexing = is_indexing && try_add(*index, at->message);
  }
  return nullptr;
}

bool MatchQueue::has_message_from_others(const TagFilter& filter, const Inbox& source) const noexcept {
  return std::ranges::any_of(all_.places, [&](const QueuePlace& place) {
    return &place.message.inbox != &source && filter.fits(place.message.tag);
  });
}

void MatchQueue::add_mask(std::uint64_t mask) {
  ++receives_by_mask_[mask];
  ++masked_count_;
}

void MatchQueue::remove_mask(std::uint64_t mask) noexcept {
  --masked_count_;
  // The last mask stays, since the next receive is likely to use it again.
  const auto found = receives_by_mask_.find(mask);
  if (--found->second == 0 && receives_by_mask_.size() > 1) receives_by_mask_.erase(found);
}

PostedReceive* MatchQueue::earlier_masked(std::uint64_t tag, PostedReceive* best) noexcept {
  for (const auto& [mask, count] : receives_by_mask_) best = earlier(best, receives_.first(tag & mask, mask));
  return best;
}

void MatchQueue::unpost_all_for(std::uint64_t tag) noexcept {
  while (PostedReceive* receive = find_receive(tag)) unpost(*receive);
}

void MatchQueue::give_up(const Error& cause) {
  List<PostedReceive> all;
  receives_.move_all_to(all);
  all.sort([](const PostedReceive& left, const PostedReceive& right) { return left.order < right.order; });
  while (!all.empty()) {
    PostedReceive& receive = all.front();
    unpost(receive);
    receive.give_up(cause);
  }
}

}  // namespace weft::detail
