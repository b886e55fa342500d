// The lost peers that the waits of one kind are yet to be told of, since none was waiting at the time.
#pragma once

#include <weft/error.hpp>

#include <list>
#include <utility>

namespace weft::detail {

class UntoldLosses {
 public:
  void add(const Error& loss) {
    if (losses_.size() < most) losses_.push_back(loss);
  }
  [[nodiscard]] bool empty() const noexcept { return losses_.empty() && !of_last_peer; }
  /// The oldest, which must exist.
  Error take() noexcept {
    if (losses_.empty()) return std::exchange(of_last_peer, {});
    Error oldest = std::move(losses_.front());
    losses_.pop_front();
    return oldest;
  }

  /// That no peer is left. Unlike the others, this can stop being true before it is told.
  Error of_last_peer;

 private:
  static constexpr std::size_t most = 1024;
  std::list<Error> losses_;
};

}  // namespace weft::detail
