// The measured loop of one thread, warp, block or grid.
#pragma once

#include <weft/device.hpp>

#include "perf/job.hpp"

namespace weft::apps::perf {

/// Each call is inlined whole, so streams and ping-pongs share one loop, which keeps the build short, and `put_single`
/// is compiled apart from the other verbs, which leaves it the registers.
template <class Group, bool IsSingle>
class Poster {
 public:
  WEFT_DEVICE Poster(Group& group, const Job& job, std::uint32_t id)
      : group_(group), job_(job), id_(id), slot_(job.first_slot) {}

  /// In a ping-pong each poster plays with the peer's poster of the same id, and the answer stands in for a request.
  /// What is still in flight at the end is left to the host's flush.
  /// `on_iteration(count)` is called once in each iteration, with how many came before it.
  template <class OnIteration>
  WEFT_DEVICE device::Status run(OnIteration& on_iteration) {
    const bool streams = job_.turn == Turn::none;
    Requests requests{job_.requests};
    std::uint32_t oldest = 0;
    FlowWindow window{job_.posting.flow_window};
    device::Status status = device::Status::ok;
    for (std::uint64_t iteration = job_.first; status == device::Status::ok; ++iteration) {
      const bool is_over = iteration == job_.end;
      if (!streams) {
        const std::uint64_t due = job_.turn == Turn::second && !is_over ? iteration + 1 : iteration;
        status = device::wait(group_, job_.counters, id_, due);
      }
      if (is_over || status != device::Status::ok) break;

      const bool is_final = iteration + 1 == job_.end;
      const bool ends_window = window.ends_with_next(is_final);
      device::Request* request = streams && ends_window ? &requests.ring[oldest] : nullptr;
      status = post({job_.posting.channel(id_, iteration), ends_window, request});
      on_iteration(iteration - job_.first);  // While the put travels.
      if (request != nullptr && !is_final && status == device::Status::ok) {
        if (++oldest == job_.requests) oldest = 0;
        status = device::wait(group_, list_of_oldest(), requests.ring[oldest]);
      }
    }
    return status;
  }

 private:
  /// Clears only those in use: all of them would be a kilobyte of stores for each thread. A clear request is done.
  union Requests {
    WEFT_DEVICE explicit Requests(std::uint32_t count) {
      for (std::uint32_t index = 0; index < count; ++index) ring[index] = device::Request{};
    }
    device::Request ring[Job::max_requests];
  };

  WEFT_DEVICE device::Status post(const device::Options& options) {
    const device::Counter counter{job_.counter_element, 1, id_ * sizeof(std::uint64_t)};
    const std::uint64_t slot = slot_;
    if (++slot_ == job_.slots) slot_ = 0;
    if constexpr (IsSingle) {
      const std::uint64_t offset = slot * job_.slot_size + id_ * job_.size;
      return device::put_single(group_, job_.list, {0, offset, offset, job_.size}, counter, options);
    } else {
      const std::uint64_t place = slot * job_.posters + id_;
      if (job_.verb == Verb::counter_inc) return device::counter_inc(group_, job_.list, counter, options);
      if (job_.verb == Verb::put_multi) return device::put_multi(group_, job_.lists[place], counter, options);
      const device::Part* parts = job_.parts + place * job_.part_count;
      return device::put_multi_partial(group_, job_.list, parts, job_.part_count, counter, options);
    }
  }

  /// A request goes with the list that it was posted through. The windows in flight fill the slots exactly, so the
  /// oldest ended in the slot that the next will end in.
  WEFT_DEVICE device::List list_of_oldest() const {
    if (IsSingle || job_.verb != Verb::put_multi) return job_.list;
    return job_.lists[(slot_ + job_.posting.flow_window - 1) % job_.slots * job_.posters + id_];
  }

  Group& group_;
  const Job& job_;
  std::uint32_t id_;
  std::uint32_t slot_;
};

}  // namespace weft::apps::perf
