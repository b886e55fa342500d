// The transfers that wait for a striper or the packer, in two classes.
#pragma once

#include "actors/transfer/transfer.hpp"

namespace weft::detail {

/// Urgent transfers go first, until they lead by 2 MiB. From then on the background gets one byte for every eight.
class TransferQueue {
 public:
  void push(Transfer& transfer) noexcept { (transfer.is_urgent() ? urgent_ : background_).push_back(transfer); }
  [[nodiscard]] bool empty() const noexcept { return urgent_.empty() && background_.empty(); }

  /// The classes, in the order that they are to be served.
  [[nodiscard]] std::array<List<Transfer>*, 2> classes() noexcept {
    if (lead_ >= most_lead) return {&background_, &urgent_};
    return {&urgent_, &background_};
  }
  /// Call it while the transfer is still queued.
  void on_started(const Transfer& transfer, std::uint64_t bytes) noexcept {
    const std::uint64_t cost = bytes + kib;
    if (background_.empty()) {
      lead_ = 0;
    } else {
      lead_ = transfer.is_urgent() ? std::min(lead_ + cost, 4 * most_lead) : lead_ - std::min(lead_, 8 * cost);
    }
  }

 private:
  static constexpr std::uint64_t most_lead = 2 * mib;

  List<Transfer> urgent_;
  List<Transfer> background_;
  std::uint64_t lead_ = 0;
};

}  // namespace weft::detail
