// The importer's end of the checks: it asks the owner's monitor whether the ranges of a chunk are still allocated.
// A chunk's `lane_mark` counts its unanswered checks.
#pragma once

#include <deque>

#include "device/ipc/monitor_page.hpp"
#include "transports/api/chunk.hpp"

namespace weft::detail::cuda {

class RangeChecker : Immovable {
 public:
  struct Range {
    std::uint64_t allocation;
    std::uint64_t offset;
    std::uint64_t size;
  };

  explicit RangeChecker(const local::PeerLink& link)
      : mine_(MonitorPage::mine(link)), theirs_(MonitorPage::theirs(link)) {}

  /// Says that checks are about to come, so that the monitor wakes while they are being prepared.
  void announce() noexcept { theirs_.wake_monitor(); }
  /// `send` must follow.
  void ask(Chunk& chunk, const Range& range) {
    checks_.push_back({range, &chunk});
    ++chunk.lane_mark;
  }

  /// Passes on as many as the page has room for.
  void send() noexcept {
    const std::uint64_t end = answered_ + std::min<std::uint64_t>(checks_.size(), MonitorPage::check_slots);
    if (sent_ == end) return;
    // Relaxed: the counter publishes the slots.
    for (constexpr auto relaxed = std::memory_order_relaxed; sent_ != end; ++sent_) {
      const Range& range = checks_[sent_ - answered_].range;
      MonitorPage::Check& slot = mine_.checks[sent_ % MonitorPage::check_slots];
      slot.allocation.store(range.allocation, relaxed);
      slot.offset.store(range.offset, relaxed);
      slot.size.store(range.size, relaxed);
    }
    mine_.checks_asked = sent_;
    theirs_.wake_monitor();
  }

  /// Calls `take(chunk, allocation, state)` for each new answer, and says whether there were any.
  template <class Take>
  bool take_answers(Take take) {
    if (checks_.empty()) return false;
    const std::uint64_t end = std::clamp(theirs_.checks_answered.load(), answered_, sent_);
    if (end == answered_) return false;
    while (answered_ != end) {
      // Relaxed: the counter has published it.
      const RangeState state = theirs_.answers[answered_++ % MonitorPage::check_slots].load(std::memory_order_relaxed);
      const Check check = checks_.front();
      checks_.pop_front();
      if (check.chunk == nullptr) continue;
      --check.chunk->lane_mark;
      take(*check.chunk, check.range.allocation, state);
    }
    send();
    return true;
  }

  /// For a chunk that ends before its answers have come.
  void forget(Chunk& chunk) noexcept {
    if (std::exchange(chunk.lane_mark, 0) == 0) return;
    for (Check& check : checks_) {
      if (check.chunk == &chunk) check.chunk = nullptr;
    }
  }

 private:
  struct Check {
    Range range;
    Chunk* chunk;
  };

  MonitorPage& mine_;
  MonitorPage& theirs_;
  std::deque<Check, PoolAllocator<Check>> checks_;  // Those that have no answer.
  std::uint64_t sent_ = 0;
  std::uint64_t answered_ = 0;
};

}  // namespace weft::detail::cuda
