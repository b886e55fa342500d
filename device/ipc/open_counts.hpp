// Counts the openings of something that the driver gives to all who open it. Closing it for one may close it for the
// others too, so that is put off until all are to go.
#pragma once

#include <map>

namespace weft::detail::cuda {

template <class Handle>
class OpenCounts {
 public:
  void add(Handle handle) { ++counts_[handle].opened; }

  /// How many openings to close now: none, or all.
  [[nodiscard]] unsigned give_up(Handle handle) noexcept {
    const auto place = counts_.find(handle);
    if (++place->second.given_up != place->second.opened) return 0;
    return counts_.extract(place).mapped().opened;
  }

 private:
  struct Counts {
    unsigned opened = 0;
    unsigned given_up = 0;
  };
  std::map<Handle, Counts> counts_;
};

}  // namespace weft::detail::cuda
