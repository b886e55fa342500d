// Remembering the failures that nobody has seen, and refusing the bare notes behind them.
#include "actors/rma/earlier_failure_check.hpp"

#include "engine/support/error_internals.hpp"

namespace weft::detail {

bool EarlierFailureCheck::admit(BareNote& note, std::uint64_t number, std::uint64_t seen) {
  note.number_ = number;
  prune();
  if (unseen_.empty() && ErrorInternals::seen_as(last_seen_) <= seen) {
    note.reported_before_ = last_refused_;
    waiting_.push_back(note);
    return true;
  }
  const Error failure = unseen_.empty() ? last_seen_ : unseen_.front().error;
  refuse(note, failure);
  return false;
}

void EarlierFailureCheck::on_failure(std::uint64_t number, const Error& failure) {
  if (number > last_refused_ && failure.code() != Errc::cancelled) remember(number, failure);
  for (auto after = waiting_.end(); after != waiting_.begin() && std::prev(after)->number_ > number;) {
    BareNote& note = *std::prev(after);
    if (number > note.reported_before_) {
      refuse(note, failure);
    } else {
      --after;
    }
  }
}

void EarlierFailureCheck::remember(std::uint64_t number, const Error& failure) {
  // A breakdown ends the connection, so no note gets past a failure that could not be remembered.
  loop_.or_break_down([&] { unseen_.push_back({failure, number}); });
  if (unseen_.size() >= prune_at_) prune();
}

void EarlierFailureCheck::refuse(BareNote& note, const Error& failure) {
  note.unlink();
  if (failure.code() != Errc::cancelled) {
    // The one failure that the note's error quotes stands for all before the note, until either error is seen.
    last_refused_ = std::max(last_refused_, note.number_);
    std::erase_if(unseen_, [&](const Failure& each) { return each.number <= note.number_; });
    remember(note.number_, failure);
  }
  note.on_earlier_failure(failure);
}

/// Forgets the failures that have been seen. Of those whose futures were dropped unseen, the latest is enough.
void EarlierFailureCheck::prune() {
  std::uint64_t last_dropped = 0;
  for (const Failure& each : unseen_) {
    if (ErrorInternals::is_dropped_unseen(each.error)) last_dropped = std::max(last_dropped, each.number);
  }
  std::erase_if(unseen_, [&](const Failure& each) {
    const std::uint64_t seen_as = ErrorInternals::seen_as(each.error);
    if (seen_as > ErrorInternals::seen_as(last_seen_)) last_seen_ = each.error;
    return seen_as != 0 || (each.number < last_dropped && ErrorInternals::is_dropped_unseen(each.error));
  });
  prune_at_ = 2 * unseen_.size() + 8;
}

}  // namespace weft::detail
