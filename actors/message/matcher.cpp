// The slower parts of matching: unexpected messages, masks, and giving up.
#include "actors/message/matcher.hpp"

namespace weft::detail {

void Matcher::offer(InboundMessage& arrival) {
  if (arrival.order == 0) arrival.order = ++next_order_;
  while (PostedReceive* receive = find_receive(arrival.tag, &arrival.peer)) {
    take_receive(*receive);
    if (receive->take(arrival)) return;
  }
  if (unexpected_.empty()) {
    shape_.reset();
    last_indexed_ = searched_in_line_ = 0;
  }
  if (shape_) index(arrival, *shape_);
  insert_in_order(unexpected_, arrival);
  insert_in_order(by_tag_.queue(arrival.tag, nullptr), arrival);
  insert_in_order(by_tag_and_source_.queue(arrival.tag, &arrival.peer), arrival);
}

InboundMessage* Matcher::search(const TagFilter& selector) {
  if (selector.is_exact()) {
    return selector.source == nullptr ? by_tag_.first(selector.tag, nullptr)
                                      : by_tag_and_source_.first(selector.tag, selector.source);
  }
  const Shape shape{selector.mask, selector.source != nullptr};
  if (shape == shape_) return by_shape_.first(selector.tag & selector.mask, selector.source);

  constexpr std::size_t free_steps = 16, steps_per_insertion = 16, least_steps = 1024;
  std::size_t steps = 0;
  auto found = unexpected_.begin();
  for (; found != unexpected_.end() && !selector.fits(found->tag, &found->peer); ++found) ++steps;
  searched_in_line_ += steps - std::min(steps, free_steps);
  if (searched_in_line_ > steps_per_insertion * last_indexed_ + least_steps) index_by(shape);
  return found == unexpected_.end() ? nullptr : &*found;
}

void Matcher::index_by(const Shape& shape) {
  shape_.reset();
  last_indexed_ = searched_in_line_ = 0;
  for (InboundMessage& arrival : unexpected_) arrival.Link<WithMaskedTag>::unlink();
  try {
    for (InboundMessage& arrival : unexpected_) {
      index(arrival, shape);
      ++last_indexed_;
    }
    shape_ = shape;
  } catch (const std::bad_alloc&) {
    // Searching in line needs no memory, and receiving is what frees some.
  }
}

void Matcher::index(InboundMessage& arrival, const Shape& shape) {
  insert_in_order(by_shape_.queue(arrival.tag & shape.mask, shape.has_source ? &arrival.peer : nullptr), arrival);
}

List<PostedReceive>& Matcher::join_masked(PostedReceive& receive) {
  const TagFilter& selector = receive.selector;
  auto* group = std::ranges::find(masked_, selector.mask, &MaskedReceives::mask);
  if (group == masked_.end()) group = std::ranges::find(masked_, std::size_t{0}, &MaskedReceives::count);
  receive.mask_index = static_cast<std::uint8_t>(group - masked_.begin());
  List<PostedReceive>* queue = &with_other_masks_;
  if (group != masked_.end()) {
    queue = &group->queues.queue(selector.tag & selector.mask, selector.source);
    group->mask = selector.mask;
    ++group->count;
  }
  ++masked_count_;
  return *queue;
}

void Matcher::leave_masked(const PostedReceive& receive) noexcept {
  --masked_count_;
  if (receive.mask_index < masked_.size()) --masked_[receive.mask_index].count;
}

PostedReceive* Matcher::earlier_masked(std::uint64_t tag, const Peer* source, PostedReceive* best) noexcept {
  const auto is_earlier = [&](const PostedReceive& receive) { return best == nullptr || receive.order < best->order; };
  for (MaskedReceives& group : masked_) {
    if (group.count == 0) continue;
    for (const Peer* from : {static_cast<const Peer*>(nullptr), source}) {
      PostedReceive* first = group.queues.first(tag & group.mask, from);
      if (first != nullptr && is_earlier(*first)) best = first;
    }
  }
  for (PostedReceive& other : with_other_masks_) {
    if (!is_earlier(other)) break;
    if (other.selector.fits(tag, source)) return &other;
  }
  return best;
}

void Matcher::give_up(const Peer* source, const Error& cause) {
  List<PostedReceive> chosen;
  const auto choose = [&](List<PostedReceive>& queue) {
    for (auto at = queue.begin(); at != queue.end();) {
      PostedReceive& receive = *at++;
      if (source != nullptr && receive.selector.source != source) continue;
      unpost(receive);
      chosen.push_back(receive);
    }
  };
  if (source == nullptr) from_any_.for_each(choose);
  if (source == nullptr || from_one_count_ != 0) {
    from_one_.for_each(choose);
    for (MaskedReceives& group : masked_) group.queues.for_each(choose);
    choose(with_other_masks_);
  }
  while (PostedReceive* receive = pop_front(chosen)) receive->give_up(cause);
}

}  // namespace weft::detail
