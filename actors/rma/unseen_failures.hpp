// Finds the operations that failed and whose futures were dropped unread, so that a flush can report them.
//
// Each flush ends a round, and reports the failures of that round and those before. An operation that starts after it
// may well fail before it completes, and is still the next flush's to report.
#pragma once

#include <weft/detail/future_state.hpp>

#include <map>

#include "engine/support/containers.hpp"

namespace weft::detail {

class UnseenFailures {
 public:
  /// The round of an operation that starts at this moment.
  [[nodiscard]] std::uint64_t round() const noexcept { return round_; }
  std::uint64_t end_round() noexcept { return round_++; }

  void add(Ref<StateBase> failed, std::uint64_t its_round) {
    undecided_.push_back({std::move(failed), its_round});
    if (undecided_.size() >= sift_at_) sift();
  }

  /// The first unseen failure up to the end of `last_round`, if there is one. The others until then are forgotten.
  Error take(std::uint64_t last_round) {
    sift();
    const auto later = first_by_round_.upper_bound(last_round);
    Error first = later != first_by_round_.begin() ? first_by_round_.begin()->second : Error{};
    first_by_round_.erase(first_by_round_.begin(), later);
    return first;
  }

 private:
  struct Failed {
    Ref<StateBase> state;
    std::uint64_t round;
  };

  /// Lets go of the futures that have been read or dropped, and keeps the first dropped failure of each round.
  void sift() {
    std::erase_if(undecided_, [&](const Failed& failed) {
      const StateBase& state = *failed.state;
      const bool is_dropped = state.is_sole_holder();
      if (is_dropped && !state.was_failure_read()) first_by_round_.try_emplace(failed.round, state.failure);
      return is_dropped || state.was_failure_read();
    });
    sift_at_ = 2 * undecided_.size() + 8;
  }

  std::uint64_t round_ = 0;
  PoolVector<Failed> undecided_;
  std::size_t sift_at_ = 8;
  std::map<std::uint64_t, Error> first_by_round_;
};

}  // namespace weft::detail
