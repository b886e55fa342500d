// Finds the operations that failed and whose futures were dropped unread, so that a flush can report them.
#pragma once

#include <weft/detail/future_state.hpp>

#include "engine/containers.hpp"

namespace weft::detail {

class UnseenFailures {
 public:
  void add(Ref<StateBase> failed) {
    undecided_.push_back(std::move(failed));
    if (undecided_.size() >= sift_at_) sift();
  }

  /// The first such failure since the last call, if there is one.
  Error take() {
    sift();
    return std::exchange(first_, {});
  }

 private:
  /// Lets go of those that have been read, or can no longer be.
  void sift() {
    std::erase_if(undecided_, [&](const Ref<StateBase>& state) {
      const bool is_dropped = state->is_sole_holder();
      if (is_dropped && !state->was_failure_read() && !first_) first_ = state->failure;
      return is_dropped || state->was_failure_read();
    });
    sift_at_ = 2 * undecided_.size() + 8;
  }

  PoolVector<Ref<StateBase>> undecided_;
  std::size_t sift_at_ = 8;
  Error first_;
};

}  // namespace weft::detail
