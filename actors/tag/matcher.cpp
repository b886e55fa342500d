// The slower parts of matching: unexpected messages, masks, and giving up.
#include "actors/tag/matcher.hpp"

namespace weft::detail {

void Matcher::offer(Arrival& arrival) {
  if (arrival.order == 0) arrival.order = ++next_order_;
  while (Posted* receive = find_receive(arrival.tag, &arrival.peer)) {
    take_receive(*receive);
    if (receive->take(arrival)) return;
  }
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

Posted* Matcher::earlier_masked(std::uint64_t tag, const Peer* source, Posted* best) noexcept {
  for (Posted& masked : masked_) {
    if (best != nullptr && best->order < masked.order) break;
    if (masked.selector.fits(tag, source)) return &masked;
  }
  return best;
}

void Matcher::give_up(const Peer* source, const Error& cause) {
  List<Posted> chosen;
  const auto choose = [&](List<Posted>& queue) {
    for (auto at = queue.begin(); at != queue.end();) {
      Posted& receive = *at++;
      if (source != nullptr && receive.selector.source != source) continue;
      unpost(receive);
      chosen.push_back(receive);
    }
  };
  if (source == nullptr) from_any_.for_each(choose);
  if (source == nullptr || from_one_count_ != 0) {
    from_one_.for_each(choose);
    choose(masked_);
  }
  while (Posted* receive = pop_front(chosen)) receive->give_up(cause);
}

}  // namespace weft::detail
