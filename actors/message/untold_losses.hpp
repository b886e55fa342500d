// The lost peers that the waits of one kind are yet to be told of, since none was waiting at the time.
#pragma once

#include <weft/error.hpp>

#include <list>

namespace weft::detail {

class UntoldLosses {
 public:
  void add(const Error& loss) {
    if (losses_.size() < most) losses_.push_back(loss);
  }
  [[nodiscard]] bool empty() const noexcept { return losses_.empty(); }
  /// The oldest, which must exist.
  Error take() noexcept {
    Error oldest = std::move(losses_.front());
    losses_.pop_front();
    return oldest;
  }
  void clear() noexcept { losses_.clear(); }

 private:
  static constexpr std::size_t most = 1024;
  std::list<Error> losses_;
};

}  // namespace weft::detail
