// The unexpected side of matching.
#include "actors/tag/matcher.hpp"

namespace weft::detail {

void Matcher::offer(Arrival& arrival) {
  if (arrival.order == 0) arrival.order = ++next_order_;
  if (Posted* receive = take_receive(arrival.tag, &arrival.peer)) return receive->take(arrival);
  insert_in_order(unexpected_, arrival);
  insert_in_order(by_tag_.queue(arrival.tag, nullptr), arrival);
  insert_in_order(by_tag_and_source_.queue(arrival.tag, &arrival.peer), arrival);
}

Arrival* Matcher::search(const Selector& selector) noexcept {
  if (selector.is_exact()) {
    return selector.source == nullptr ? by_tag_.first(selector.tag, nullptr)
                                      : by_tag_and_source_.first(selector.tag, selector.source);
  }
  for (Arrival& arrival : unexpected_) {
    if (selector.fits(arrival.tag, &arrival.peer)) return &arrival;
  }
  return nullptr;
}

void Matcher::take_all(List<Posted>& all) noexcept {
  from_any_.take_all(all);
  from_one_.take_all(all);
  all.splice(all.end(), masked_);
}

}  // namespace weft::detail
