// The header that kernels include: puts and counters that need no return to the host. <weft/cuda.hpp> makes the
// handles.
//
// Groups:     each call takes `Thread{}`, `Warp{}`, `Block{}` or a `Grid`: the threads that make it together.
// Routes:     the kernel writes a peer's memory itself where that is mapped. Otherwise it posts to the channel's queue,
//             which the worker's device actor drains into whichever lane reaches the peer. The code is the same.
// Completion: when a call returns, the source may be changed. A request says when the data is at the target.
// Order:      operations on one channel take effect at a peer in their order, and channels are independent. Whoever
//             sees a counter move sees the data of its operation, and of the earlier ones on that channel.
//             Writes to the same bytes through two different keys are not ordered.
// Errors:     a bad argument writes nothing. Once an operation has failed at a peer, all later ones of that list to
//             that peer fail too. No call waits for ever unless it is given `no_limit`.
// Registers:  a call needs about 72, so a kernel with more than 768 threads in a block needs `__launch_bounds__`.
#pragma once

#include <weft/device/counters.hpp>
#include <weft/device/groups.hpp>
#include <weft/device/operation.hpp>

namespace weft::device {

/// Writes bytes of one element, and then adds to the counter, if there is one.
template <class Group>
WEFT_DEVICE Status put_single(Group&& group, const List& list, const Part& part, const Counter& counter = {},
                              const Options& options = {}) {
  if constexpr (!detail::spans_grid<Group>) {
    if (Request request; detail::try_put(group, list, part, counter, options, request))
      return detail::answer(options, request);
  }
  const Part copy = part;  // Only this way needs it in memory.
  return detail::carry_out(static_cast<Group&&>(group), list, {&copy, 1}, counter, options);
}

/// Writes every element whole, apart from the counter's. With a counter, all must be at the counter's peer.
template <class Group>
WEFT_DEVICE Status put_multi(Group&& group, const List& list, const Counter& counter = {},
                             const Options& options = {}) {
  const detail::Parts parts{nullptr, list.size() - (counter.element < list.size() ? 1 : 0)};
  return detail::carry_out(static_cast<Group&&>(group), list, parts, counter, options);
}

/// Writes chosen parts, in no order. Every thread of the group must find the same `count` parts at its `parts`.
template <class Group>
WEFT_DEVICE Status put_multi_partial(Group&& group, const List& list, const Part* parts, std::uint32_t count,
                                     const Counter& counter = {}, const Options& options = {}) {
  if (parts == nullptr && count != 0) return detail::answer(options, {0, 0, 0, 0, Status::invalid_argument});
  group.sync();  // The group may just have written them.
  return detail::carry_out(static_cast<Group&&>(group), list, {parts, count}, counter, options);
}

/// Adds to a counter, once for the whole group.
template <class Group>
WEFT_DEVICE Status counter_inc(Group&& group, const List& list, Counter counter, const Options& options = {}) {
  if (counter.element == Counter::none) counter.element = list.size();  // Here that is just a bad index.
  return detail::carry_out(static_cast<Group&&>(group), list, {nullptr, 0}, counter, options);
}

/// `Status::pending` until the operation, and the earlier ones on its channel, are at the target or have failed.
template <class Group>
WEFT_DEVICE Status test(Group&& group, const List& list, Request& request) {
  group.sync();
  const Status status = group.rank() == 0 ? detail::look_at(list, request) : Status::ok;
  return detail::share(group, status);
}

/// Waits until `test` would say something else than `pending`, or until the limit.
template <class Group>
WEFT_DEVICE Status wait(Group&& group, const List& list, Request& request, std::uint64_t limit_ns = default_limit_ns) {
  group.sync();
  Status status = group.rank() == 0 ? detail::look_at(list, request) : Status::ok;
  if (status == Status::pending) {
    for (detail::TimedBackoff patience{limit_ns}; status == Status::pending;)
      status = patience.wait() ? detail::look_at(list, request) : Status::timed_out;
  }
  return detail::share(group, status);
}

}  // namespace weft::device
