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
    if (has_one_thread() && count_.load(std::memory_order_relaxed) != 1) {
      add(-1);
    } else {
      drop();
    }
  }

 protected:
  ~HandleCount() = default;

  /// Gives the count from before.
  std::int64_t add(std::int64_t change) noexcept {
    // Acquire-release: what every holder did happens before what follows the last one's drop.
    if (!has_one_thread()) return count_.fetch_add(change, std::memory_order_acq_rel);
    const std::int64_t before = count_.load(std::memory_order_relaxed);
    count_.store(before + change, std::memory_order_relaxed);
    return before;
  }
  /// Takes back a handle that may be the last.
  virtual void drop() noexcept = 0;

 private:
  static bool has_one_thread() noexcept {
#if __has_include(<sys/single_threaded.h>)
    return __libc_single_threaded != 0;
#else
    return false;
#endif
  }

  std::atomic<std::int64_t> count_{0};
};

}  // namespace weft::detail
