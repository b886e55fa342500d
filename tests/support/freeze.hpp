// Holds a worker still, to make a race come out one way.
#pragma once

#include <weft/weft.hpp>

#include <future>
#include <thread>

namespace weft::test {

/// From construction until `thaw`, the worker handles nothing, in either mode, and posts to it wait in its mailbox.
/// Don't ask it for metrics meanwhile.
class Freeze {
 public:
  explicit Freeze(const Worker& worker);
  Freeze(const Freeze&) = delete;
  Freeze& operator=(const Freeze&) = delete;
  ~Freeze() { thaw(); }

  /// An inline worker then belongs to the calling thread.
  void thaw();

 private:
  const Worker& worker_;
  std::promise<void> frozen_;
  std::promise<void> thawed_;
  std::thread holder_;
};

}  // namespace weft::test
