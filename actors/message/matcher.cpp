// The slower parts of matching: unexpected messages, masks, and giving up.
#include "actors/message/matcher.hpp"

namespace weft::detail {

void Matcher::offer(InboundMessage& message) {
  if (message.order == 0) message.order = ++next_order_;
  while (PostedReceive* receive = find_receive(message.tag, &message.inbox)) {
    take_receive(*receive);
    if (receive->take(message)) return;
  }
  if (unexpected_.empty()) {
    shape_.reset();
    last_indexed_ = linear_steps_ = 0;
  }
  if (shape_) index(message, *shape_);
  insert_in_order(unexpected_, message);
  insert_in_order(by_tag_.queue(message.tag, nullptr), message);
  insert_in_order(by_tag_and_source_.queue(message.tag, &message.inbox), message);
}

InboundMessage* Matcher::search(const TagFilter& filter) {
  if (filter.is_exact()) {
    return filter.source == nullptr ? by_tag_.first(filter.tag, nullptr)
                                    : by_tag_and_source_.first(filter.tag, filter.source);
  }
  const MaskShape shape{filter.mask, filter.source != nullptr};
  if (shape == shape_) return by_shape_.first(filter.tag & filter.mask, filter.source);

  constexpr std::size_t free_steps = 16, steps_per_insertion = 16, least_steps = 1024;
  std::size_t steps = 0;
  auto found = unexpected_.begin();
  for (; found != unexpected_.end() && !filter.fits(found->tag, &found->inbox); ++found) ++steps;
  linear_steps_ += steps - std::min(steps, free_steps);
  if (linear_steps_ > steps_per_insertion * last_indexed_ + least_steps) index_by(shape);
  return found == unexpected_.end() ? nullptr : &*found;
}

void Matcher::index_by(const MaskShape& shape) {
  shape_.reset();
  last_indexed_ = linear_steps_ = 0;
  for (InboundMessage& message : unexpected_) message.Link<WithMaskedTag>::unlink();
  try {
    for (InboundMessage& message : unexpected_) {
      index(message, shape);
      ++last_indexed_;
    }
    shape_ = shape;
  } catch (const std::bad_alloc&) {
    // A linear search needs no memory, and receiving is what frees some.
  }
}

void Matcher::index(InboundMessage& message, const MaskShape& shape) {
  insert_in_order(by_shape_.queue(message.tag & shape.mask, shape.has_source ? &message.inbox : nullptr), message);
}

List<PostedReceive>& Matcher::join_masked(PostedReceive& receive) {
  const TagFilter& filter = receive.filter;
  auto* group = std::ranges::find(masked_, filter.mask, &MaskedReceives::mask);
  if (group == masked_.end()) group = std::ranges::find(masked_, std::size_t{0}, &MaskedReceives::count);
  receive.mask_index = static_cast<std::uint8_t>(group - masked_.begin());
  List<PostedReceive>* queue = &with_other_masks_;
  if (group != masked_.end()) {
    queue = &group->queues.queue(filter.tag & filter.mask, filter.source);
    group->mask = filter.mask;
    ++group->count;
  }
  ++masked_count_;
  return *queue;
}

void Matcher::leave_masked(const PostedReceive& receive) noexcept {
  --masked_count_;
  if (receive.mask_index < masked_.size()) --masked_[receive.mask_index].count;
}

PostedReceive* Matcher::earlier_masked(std::uint64_t tag, const Inbox* source, PostedReceive* best) noexcept {
  const auto is_earlier = [&](const PostedReceive& receive) { return best == nullptr || receive.order < best->order; };
  for (MaskedReceives& group : masked_) {
    if (group.count == 0) continue;
    for (const Inbox* from : {static_cast<const Inbox*>(nullptr), source}) {
      PostedReceive* first = group.queues.first(tag & group.mask, from);
      if (first != nullptr && is_earlier(*first)) best = first;
    }
  }
  for (PostedReceive& other : with_other_masks_) {
    if (!is_earlier(other)) break;
    if (other.filter.fits(tag, source)) return &other;
  }
  return best;
}

void Matcher::give_up(const Inbox* source, const Error& cause) {
  List<PostedReceive> chosen;
  const auto choose = [&](List<PostedReceive>& queue) {
    for (auto at = queue.begin(); at != queue.end();) {
      PostedReceive& receive = *at++;
      if (source != nullptr && receive.filter.source != source) continue;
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
