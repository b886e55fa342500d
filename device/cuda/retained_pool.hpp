// Pinned or GPU memory that is never given back to the driver: freeing waits for every running kernel, and holds up
// all other CUDA calls of the process meanwhile. Any thread may call.
#pragma once

#include <weft/detail/future_state.hpp>

#include <array>
#include <bit>
#include <deque>
#include <mutex>
#include <vector>

#include "engine/support/system.hpp"

namespace weft::detail::cuda {

class RetainedPool : Immovable {
 public:
  /// `grow(size)` gets more from the driver, or throws.
  template <class Grow>
  std::byte* take(std::size_t size, Grow grow) {
    const std::size_t whole = rounded(size);
    std::unique_lock lock{mutex_};
    for (; !quarantine_.empty() && quarantine_.front().until <= Clock::now(); quarantine_.pop_front())
      free_list(quarantine_.front().size).push_back(quarantine_.front().data);
    if (free_list(size).empty()) {
      const std::size_t slab = std::max(whole, std::min(64 * whole, 2 * mib));
      lock.unlock();  // It takes milliseconds.
      std::byte* data = grow(slab);
      lock.lock();
      for (std::size_t offset = 0; offset < slab; offset += whole) free_list(size).push_back(data + offset);
    }
    std::byte* block = free_list(size).back();
    free_list(size).pop_back();
    return block;
  }

  void give(std::byte* data, std::size_t size) {
    const std::scoped_lock lock{mutex_};
    free_list(size).push_back(data);
  }
  /// For memory that a kernel may still look at, to find that its handle has been closed.
  void give_after_quarantine(std::byte* data, std::size_t size) {
    const std::scoped_lock lock{mutex_};
    quarantine_.push_back({data, size, time_after(std::chrono::seconds{1})});
  }

 private:
  struct Quarantined {
    std::byte* data;
    std::size_t size;
    Clock::time_point until;
  };

  static std::size_t rounded(std::size_t size) noexcept { return std::bit_ceil(std::max<std::size_t>(size, 256)); }
  std::vector<std::byte*>& free_list(std::size_t size) noexcept {
    return free_lists_[static_cast<std::size_t>(std::countr_zero(rounded(size)))];
  }

  std::mutex mutex_;
  std::array<std::vector<std::byte*>, 64> free_lists_;
  std::deque<Quarantined> quarantine_;
};

}  // namespace weft::detail::cuda
