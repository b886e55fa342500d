// How kernels learn that a peer takes no more operations. Not part of the API.
#pragma once

#include <weft/device/atomics.hpp>

namespace weft::device::detail {

/// A kernel learns of it at most this long after the worker has. One thread asks again at half time, so that a kernel
/// that keeps posting never has to wait for the answer.
inline constexpr std::uint64_t cached_status_lasts_ns = 1'000'000;

// Relaxed, apart from the time: a status only ever goes from good to bad, and publishes nothing.
WEFT_DEVICE Status refresh_status(CachedPeerStatus& cached_status, const PeerStatus& peer_status,
                                  std::uint64_t loss_seen_at_ns) {
  for (;;) {
    if (is_due(cached_status.asked_at_ns, 4000)) {
      const std::uint64_t time_ns = now_ns();
      if (const std::uint64_t status = load_relaxed(&peer_status.refusal)) store_relaxed(&cached_status.status, status);
      raise_to(&cached_status.fetched_at_ns, time_ns);
    }
    // Acquire: a time comes with the status that was heard then.
    const std::uint64_t fetched_at_ns = load_acquire(&cached_status.fetched_at_ns);
    const auto status = static_cast<Status>(load_relaxed(&cached_status.status));
    if (status != Status::ok || (fetched_at_ns > loss_seen_at_ns && now_ns() < fetched_at_ns + cached_status_lasts_ns))
      return status;
    pause(100);
  }
}

/// Why new operations fail, by one of the list's peer statuses. What was heard before `loss_seen_at_ns` is not trusted.
WEFT_DEVICE Status refusal_of(const List& list, std::uint32_t peer_status, std::uint64_t loss_seen_at_ns) {
  CachedPeerStatus& cached_status = list.cached_status[peer_status];
  const std::uint64_t fetched_at_ns =
      loss_seen_at_ns == 0 ? load_relaxed(&cached_status.fetched_at_ns) : load_acquire(&cached_status.fetched_at_ns);
  const auto status = static_cast<Status>(load_relaxed(&cached_status.status));
  if (status != Status::ok ||
      (fetched_at_ns > loss_seen_at_ns && now_ns() - fetched_at_ns < cached_status_lasts_ns / 2))
    return status;
  return refresh_status(cached_status, list.peer_statuses[peer_status], loss_seen_at_ns);
}

}  // namespace weft::device::detail
