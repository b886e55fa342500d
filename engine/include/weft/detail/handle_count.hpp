// The count of the handles that refer to an object which outlives them. Not part of the API.
#pragma once

#include <weft/detail/pooled.hpp>

#if __has_include(<sys/single_threaded.h>)
#include <sys/single_threaded.h>
#endif

namespace weft::detail {

/// For `Ref`. Unlike a `shared_ptr`'s, it may rise from zero again, so making a handle never allocates.
class HandleCount : Immovable {
 public:
  void add_ref() noexcept { add(1); }
  void release() noexcept {
    if (add(-1) == 1) on_last_dropped();
  }

 protected:
  ~HandleCount() = default;

  /// Gives the count from before.
  std::int64_t add(std::int64_t change) noexcept {
#if __has_include(<sys/single_threaded.h>)
    if (__libc_single_threaded != 0) {  // Relaxed: there is no other thread.
      const std::int64_t before = count_.load(std::memory_order_relaxed);
      count_.store(before + change, std::memory_order_relaxed);
      return before;
    }
#endif
    // Acquire-release: what every holder did happens before `on_last_dropped`.
    return count_.fetch_add(change, std::memory_order_acq_rel);
  }
  /// On the thread that dropped it, once for each rise from zero.
  virtual void on_last_dropped() noexcept = 0;

 private:
  std::atomic<std::int64_t> count_{0};
};

}  // namespace weft::detail
