// The shared memory through which the two ends of a cuda_ipc lane look after their mappings without their workers.
//
// The driver tells nobody when memory is freed, and an importer's mapping outlives the free. So the importer asks the
// owner's `MappingMonitor` to check each range that it copies, and the owner tells the importer what to unmap.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "engine/gpu/uses.hpp"
#include "transports/local/peer_link.hpp"

namespace weft::detail::cuda {

/// What an owner says of a range. The values are seen by peers.
enum class RangeState : std::uint8_t { intact, freed, not_exported };

/// One end's page, which starts zeroed. Counters only grow, and each publishes the slots before it. All of them are
/// sequentially consistent, so that a writer's look at `is_sleeping` cannot miss a monitor that is falling asleep.
struct MonitorPage {
  static constexpr std::uint64_t check_slots = 2048, unmap_slots = 1024;

  struct Check {
    std::atomic<std::uint64_t> allocation;
    std::atomic<std::uint64_t> offset;
    std::atomic<std::uint64_t> size;
  };
  struct Unmap {
    std::atomic<std::uint64_t> allocation;
    std::atomic<std::uint64_t> is_freed;  ///< Otherwise it was released, and may be asked for again.
  };

  // This end as an importer.
  alignas(2 * cache_line) std::atomic<std::uint64_t> checks_asked;
  std::array<Check, check_slots> checks;
  alignas(2 * cache_line) std::atomic<std::uint64_t> unmaps_taken;
  /// Request n has been carried out when its slot holds more than n.
  std::array<std::atomic<std::uint64_t>, unmap_slots> unmaps_done;

  // This end as an owner.
  alignas(2 * cache_line) std::atomic<std::uint64_t> checks_answered;
  std::array<std::atomic<RangeState>, check_slots> answers;
  alignas(2 * cache_line) std::atomic<std::uint64_t> unmaps_asked;
  std::array<Unmap, unmap_slots> unmaps;

  /// The futex of this end's monitor. Whoever wakes that clears it.
  alignas(2 * cache_line) std::atomic<std::uint32_t> is_sleeping;
  /// Its rounds. If they do not grow after a wake-up, its process is stopped.
  alignas(2 * cache_line) std::atomic<std::uint64_t> rounds;

  static MonitorPage& mine(const local::PeerLink& link) noexcept;
  static MonitorPage& theirs(const local::PeerLink& link) noexcept;

  void wake_monitor() noexcept {
    if (is_sleeping.load() != 0 && is_sleeping.exchange(0) != 0)
      ::syscall(SYS_futex, &is_sleeping, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }
  /// After setting `is_sleeping`, and looking for work once more.
  void sleep(std::chrono::nanoseconds limit) noexcept {
    const timespec span{limit.count() / 1'000'000'000, limit.count() % 1'000'000'000};
    ::syscall(SYS_futex, &is_sleeping, FUTEX_WAIT, 1, &span, nullptr, 0);
  }
};

/// One end's half of the link's shared file.
struct SharedEnd {
  std::atomic<std::uint8_t> is_closed;  // Not a bool, since the peer can put any value there.
  MonitorPage monitor;
  UseTable uses;

  using Both = std::array<SharedEnd, 2>;
  static SharedEnd& mine(const local::PeerLink& link) noexcept { return link.shared<Both>()[link.side()]; }
  static SharedEnd& theirs(const local::PeerLink& link) noexcept { return link.shared<Both>()[1 - link.side()]; }
};

inline MonitorPage& MonitorPage::mine(const local::PeerLink& link) noexcept { return SharedEnd::mine(link).monitor; }
inline MonitorPage& MonitorPage::theirs(const local::PeerLink& link) noexcept {
  return SharedEnd::theirs(link).monitor;
}

}  // namespace weft::detail::cuda
