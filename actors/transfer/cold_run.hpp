// Tells when many small transfers add up to one that outgrows the cache, so that their bytes too should land with
// streaming stores. That is so while frames come back to back, each for memory that no recent one has written.
#pragma once

#include "engine/support/copy.hpp"

namespace weft::detail {

class ColdRun {
 public:
  /// Calls `copy` with whether to stream a frame of `bytes`, whose first piece goes to `first`.
  template <class Copy>
  void land(std::span<const std::byte> first, std::uint64_t bytes, Copy copy) {
    if (bytes < least_frame) return copy(false);
    const std::uint64_t began_ns = rough_time_ns();
    copy(add(first, bytes, began_ns - ended_ns_ > took_ns_));
    ended_ns_ = rough_time_ns();
    took_ns_ = ended_ns_ - began_ns;
  }

  /// `has_paused` says that more time has passed since the last frame than its copy took. The program may have used
  /// the bytes then, and so wants them in the cache.
  bool add(std::span<const std::byte> first, std::uint64_t bytes, bool has_paused) noexcept {
    const auto address = reinterpret_cast<std::uintptr_t>(first.data());
    if (landmark_ - address < first.size()) run_ = 0;
    run_ = std::min(run_ - std::min(run_, has_paused ? 4 * bytes : 0) + bytes, longest_run);
    // The landmark stays for as long as the run has lasted, so buffers that are used in turn bring a frame back to it.
    until_next_landmark_ = std::min(until_next_landmark_, run_);
    until_next_landmark_ -= std::min(until_next_landmark_, bytes);
    if (until_next_landmark_ == 0) {
      landmark_ = address;
      until_next_landmark_ = std::min(run_ + bytes, longest_run / 2);
    }
    return outgrows_cache(run_);
  }

 private:
  static constexpr std::uint64_t least_frame = 16 * kib;
  static constexpr std::uint64_t longest_run = 32 * mib;

  std::uint64_t run_ = 0;
  std::uintptr_t landmark_ = 0;
  std::uint64_t until_next_landmark_ = 0;
  std::uint64_t ended_ns_ = 0;
  std::uint64_t took_ns_ = 0;
};

}  // namespace weft::detail
