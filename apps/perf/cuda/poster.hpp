// The measured loops of one thread, warp, block or grid.
#pragma once

#include <weft/device.hpp>

#include "perf/job.hpp"

namespace weft::apps::perf {

/// `on_iteration(count)` is called once in each iteration, with how many came before it.
template <class Group>
class Poster {
 public:
  WEFT_DEVICE Poster(Group& group, const Job& job, std::uint32_t id)
      : group_(group), job_(job), id_(id), slot_(job.first_slot) {}

  /// What is still in flight at the end is left to the host's flush.
  template <class OnIteration>
  WEFT_DEVICE device::Status stream(OnIteration& on_iteration) {
    Requests requests{job_.requests};
    std::uint32_t oldest = 0;
    FlowWindow window{job_.posting.flow_window};
    for (std::uint64_t iteration = job_.first; iteration < job_.end; ++iteration) {
      on_iteration(iteration - job_.first);
      const bool ends_window = window.ends_with_next(iteration + 1 == job_.end);
      device::Status status = post(iteration, ends_window, ends_window ? &requests.ring[oldest] : nullptr);
      if (ends_window && iteration + 1 < job_.end && status == device::Status::ok) {
        if (++oldest == job_.requests) oldest = 0;
        status = await(requests.ring[oldest]);
      }
      if (status != device::Status::ok) return status;
    }
    return device::Status::ok;
  }

  /// Each poster plays with the peer's poster of the same id. The answer shows that a put arrived, so none needs a
  /// request.
  template <class OnIteration>
  WEFT_DEVICE device::Status ping_pong(OnIteration& on_iteration) {
    device::Status status = device::Status::ok;
    for (std::uint64_t iteration = job_.first; iteration < job_.end && status == device::Status::ok; ++iteration) {
      status = await_puts(job_.turn == Turn::first ? iteration : iteration + 1);
      if (status == device::Status::ok) status = post(iteration, true, nullptr);
      on_iteration(iteration - job_.first);  // While the put travels.
    }
    return status == device::Status::ok && job_.first < job_.end ? await_puts(job_.end) : status;
  }

 private:
  /// Clears only those in use: all of them would be a kilobyte of stores for each thread. A clear request is done.
  union Requests {
    WEFT_DEVICE explicit Requests(std::uint32_t count) {
      for (std::uint32_t index = 0; index < count; ++index) ring[index] = device::Request{};
    }
    device::Request ring[Job::max_requests];  // NOLINT(modernize-avoid-c-arrays): std::array is not for kernels.
  };

  WEFT_DEVICE device::Status post(std::uint64_t iteration, bool no_delay, device::Request* request) {
    const device::Options options{job_.posting.channel(id_, iteration), no_delay, request};
    const std::uint32_t slot = slot_;
    if (++slot_ == job_.slots) slot_ = 0;
    if (job_.verb != Verb::put_single) return post_other(group_, job_, id_, slot, options);
    const std::uint64_t offset = slot * job_.slot_size + id_ * job_.size;
    return device::put_single(group_, job_.list, {0, offset, offset, job_.size}, counter_of(job_, id_), options);
  }

  /// Apart, which leaves the registers to `put_single`.
  static WEFT_DEVICE_APART device::Status post_other(Group& group, const Job& job, std::uint32_t id, std::uint32_t slot,
                                                     device::Options options) {
    const device::Counter counter = counter_of(job, id);
    const std::size_t place = std::size_t{slot} * job.posters + id;
    if (job.verb == Verb::counter_inc) return device::counter_inc(group, job.list, counter, options);
    if (job.verb == Verb::put_multi) return device::put_multi(group, job.lists[place], counter, options);
    const device::Part* parts = job.parts + place * job.part_count;
    return device::put_multi_partial(group, job.list, parts, job.part_count, counter, options);
  }

  WEFT_DEVICE static device::Counter counter_of(const Job& job, std::uint32_t id) {
    return {job.counter_element, 1, id * sizeof(std::uint64_t)};
  }

  /// A request goes with the list that it was posted through. The windows in flight fill the slots exactly, so the
  /// oldest ended in the slot that the next will end in.
  WEFT_DEVICE device::Status await(device::Request& request) {
    if (job_.verb != Verb::put_multi) return device::wait(group_, job_.list, request);
    const std::uint32_t slot = (slot_ + job_.posting.flow_window - 1) % job_.slots;
    return device::wait(group_, job_.lists[slot * job_.posters + id_], request);
  }

  WEFT_DEVICE device::Status await_puts(std::uint64_t count) { return device::wait(group_, job_.counters, id_, count); }

  Group& group_;
  const Job& job_;
  std::uint32_t id_;
  std::uint32_t slot_;
};

}  // namespace weft::apps::perf
