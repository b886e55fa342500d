// Plays a script through the kernel header, as a kernel under nvcc and as host threads elsewhere.
#pragma once

#include "channels/script.hpp"

#include <weft/device.hpp>

namespace weft::test {

/// One thread's part. A team stops at its first fault, so that no limit is waited out twice.
template <class Group>
class Player {
 public:
  WEFT_DEVICE Player(Group& group, const Script& script, std::uint32_t block, std::uint32_t team)
      : group_(group), script_(script), block_(block), team_(team) {}

  WEFT_DEVICE void play() {
    std::uint64_t* runs = &script_.report->runs;
    if (block_ == 0 && team_ == 0 && group_.rank() == 0) store(runs, device::detail::load_relaxed(runs) + 1);
    for (round_ = 0; round_ < script_.rounds; ++round_) {
      for (std::uint32_t index = 0; index < script_.count; ++index) {
        const Step& step = script_.steps[index];
        if (step.block != Step::every_block && step.block != block_) continue;
        const Status status = take(step);
        if (step.is_exit && status == Status::ok && round_ + 1 < script_.rounds) continue;
        if ((bit_of(status) & step.allowed) == 0) return report(script_.report->faults[index], status);
        if (step.is_exit) return;
      }
    }
  }

 private:
  WEFT_DEVICE static void store(std::uint64_t* word, std::uint64_t value) {
    device::detail::store_relaxed(word, value);
  }

  WEFT_DEVICE void report(Report::Fault& fault, Status status) const {
    store(&fault.status, static_cast<std::uint64_t>(status));
    store(&fault.team, Group::spans_grid ? block_ : team_);
    store(&fault.round, round_);
    store(&fault.value, seen_);
    store(&fault.is_set, 1);
  }

  WEFT_DEVICE Status take(const Step& step) {
    const Job job = step.jobs != nullptr ? step.jobs[std::uint64_t{team_} * step.jobs_per_team + round_] : step.job;
    device::Request& request = requests_[step.request];
    const device::Options options{job.channel, step.no_delay, step.request != 0 ? &request : nullptr};
    const std::uint64_t value = step.value + round_ * step.value_per_round;
    seen_ = 0;
    switch (step.action) {
      case Action::put_single:
        return device::put_single(group_, step.list, job.part, job.counter, options);
      case Action::put_multi:
        return device::put_multi(group_, step.list, job.counter, options);
      case Action::put_multi_partial:
        return device::put_multi_partial(group_, step.list, step.parts, step.number, job.counter, options);
      case Action::counter_inc:
        return device::counter_inc(group_, step.list, job.counter, options);
      case Action::test_request:
        return device::test(group_, step.list, request);
      case Action::poll_request:
        return poll(step, request);
      case Action::wait_request:
        return device::wait(group_, step.list, request, step.limit_ns);
      case Action::read_counter: {
        const Status status = device::read(group_, step.counters, step.number, seen_);
        return status == Status::ok && seen_ != value ? Status::failed : status;
      }
      case Action::wait_counter:
        return device::wait(group_, step.counters, step.number, value, step.limit_ns);
      case Action::reset_counter:
        return device::reset(group_, step.counters, step.number);
      case Action::compare:
        return compare(step.bytes + job.part.remote_offset, step.original + job.part.local_offset, job.part.size);
      case Action::wipe:
        // Backwards, so that a thread spoils bytes that another would still be copying.
        for (std::uint64_t at = group_.rank(); at < value; at += group_.size())
          step.bytes[value - 1 - at] = std::byte{};
        return Status::ok;
      case Action::mark:
        if (group_.rank() == 0)
          device::detail::store_release(&script_.report->marks, round_ + 1, device::detail::Scope::system);
        return Status::ok;
      case Action::hold:
        return await_permit(round_ + 1, step.limit_ns);
      case Action::rest:
        await_permit(~std::uint64_t{0}, step.limit_ns);
        return Status::ok;
    }
    return Status::failed;
  }

  WEFT_DEVICE Status poll(const Step& step, device::Request& request) {
    for (device::detail::TimedBackoff pace{step.limit_ns};;) {
      const Status status = device::test(group_, step.list, request);
      if (status != Status::pending || group_.share(pace.wait() ? 0 : 1) != 0) return status;
    }
  }

  /// With plain loads, which a stale cache line would fool.
  WEFT_DEVICE Status compare(const std::byte* bytes, const std::byte* original, std::uint64_t size) {
    std::uint64_t at = group_.rank();
    while (at < size && bytes[at] == original[at]) at += group_.size();
    const std::uint64_t after_wrong = group_.share(at < size ? at + 1 : 0);
    if (after_wrong == 0) return Status::ok;
    seen_ = after_wrong - 1;
    return Status::failed;
  }

  WEFT_DEVICE Status await_permit(std::uint64_t count, std::uint64_t limit_ns) {
    bool is_late = false;
    if (group_.rank() == 0) {
      device::detail::TimedBackoff pace{limit_ns};
      while (!is_late && device::detail::load_acquire(&script_.report->permits) < count) is_late = !pace.wait();
    }
    return group_.share(is_late ? 1 : 0) != 0 ? Status::timed_out : Status::ok;
  }

  Group& group_;
  const Script& script_;
  std::uint32_t block_;
  std::uint32_t team_;
  std::uint32_t round_ = 0;
  std::uint64_t seen_ = 0;  // The counter's value, or where the bytes differ.
  device::Request requests_[3];
};

}  // namespace weft::test
