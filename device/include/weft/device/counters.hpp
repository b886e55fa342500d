// What kernels do with counters in their own GPU's memory.
#pragma once

#include <weft/device/arrival.hpp>
#include <weft/device/groups.hpp>
#include <weft/device/inbox.hpp>

namespace weft::device {
namespace detail {

WEFT_DEVICE Status check(const Counters& counters, std::uint32_t index) {
  if (counters.words == nullptr) return Status::invalid_argument;
  return index < counters.word_count ? Status::ok : Status::bad_index;
}

WEFT_DEVICE Status await_counter(const Counters& counters, const std::uint64_t* word, std::uint64_t target,
                                 std::uint64_t limit_ns) {
  // Acquire, throughout: sees the data that the counter stands for.
  if (load_acquire(word) >= target) return Status::ok;
  for (const std::uint64_t since_ns = now_ns();;) {
    if (load_acquire(word) >= target) return Status::ok;
    const std::uint64_t time_ns = now_ns();
    const bool is_late = time_ns - since_ns >= limit_ns;
    if (!is_late && time_ns - since_ns < ask_every_ns) continue;
    if (is_due(counters.cached_status->asked_at_ns, ask_every_ns)) {
      const std::uint64_t peer_status = load_acquire(&counters.peer_status->refusal);
      // What a peer sent before it went counts.
      if (try_drain(counters.inbox) && peer_status != 0)
        store_release(&counters.cached_status->status, peer_status, Scope::gpu);
    }
    const auto status = static_cast<Status>(load_acquire(&counters.cached_status->status));
    if (status != Status::ok || is_late) {
      if (load_acquire(word) >= target) return Status::ok;
      return status != Status::ok ? status : Status::timed_out;
    }
    pause(200);
  }
}

}  // namespace detail

/// Sets `value`. The data of the operations that it counts is then visible to the whole group.
template <class Group>
WEFT_DEVICE Status read(Group&& group, const Counters& counters, std::uint32_t index, std::uint64_t& value) {
  const Status status = detail::check(counters, index);
  if (status != Status::ok) return status;
  if (group.rank() == 0) detail::help(counters.inbox);
  value = group.share(group.rank() == 0 ? detail::load_acquire(counters.words + index) : 0);
  return Status::ok;
}

/// Waits until the counter is `target` or more; the data is then visible to the whole group. It also ends when one
/// of the counters' sources is lost, when all of them have closed, when the worker is destroyed, and at the limit.
template <class Group>
WEFT_DEVICE Status wait(Group&& group, const Counters& counters, std::uint32_t index, std::uint64_t target,
                        std::uint64_t limit_ns = default_limit_ns) {
  Status status = detail::check(counters, index);
  if (status != Status::ok) return status;
  if (group.rank() == 0) status = detail::await_counter(counters, counters.words + index, target, limit_ns);
  return detail::share(group, status);
}

/// Sets the counter to 0, once all of the group have called. An addition that lands just before is lost, so a counter
/// that peers may be moving is better left to grow. In a grid, the last block to call does it, and the others
/// do not wait for that.
template <class Group>
WEFT_DEVICE Status reset(Group&& group, const Counters& counters, std::uint32_t index) {
  Status status = detail::check(counters, index);
  if (status != Status::ok) return status;
  group.sync();
  if constexpr (detail::spans_grid<Group>) {
    if (group.blocks() > detail::Arrival::max_blocks) return Status::invalid_argument;
    const detail::Arrival arrival{counters.arrivals, detail::Arrival::next_tag(group)};
    if (group.rank() == 0) {
      const auto outcome = arrival.arrive(status, group.blocks(), detail::Scope::gpu, default_limit_ns);
      status = outcome.status;
      if (outcome.is_to_sign) detail::swap_release(counters.words + index, 0);
      if (outcome.is_to_sign) arrival.leave();
    }
  } else if (group.rank() == 0) {
    detail::swap_release(counters.words + index, 0);
  }
  return detail::share(group, status);
}

}  // namespace weft::device
