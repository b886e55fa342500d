// The words that scripts are written in: `{put(list, part).with_request(), wait_request(list).gives(Status::closed)}`.
#pragma once

#include "channels/script.hpp"

#include <weft/cuda.hpp>

#include <chrono>

namespace weft::test {

struct Call {
  /// Any of these answers is right, in place of `ok`.
  Call& gives(Status status, auto... others) {
    step.allowed = (bit_of(status) | ... | bit_of(others));
    return *this;
  }
  /// The team goes on while the answer is `ok`. It has to end with one of these before the rounds run out.
  Call& until(Status status, auto... others) { return gives(status, others...).set(step.is_exit, true); }

  Call& on_channel(std::uint32_t id) { return set(step.job.channel, id); }
  Call& no_delay(bool is_set = true) { return set(step.no_delay, is_set); }
  /// Each thread has two requests.
  Call& with_request(std::uint32_t which = 1) { return set(step.request, which); }
  /// The other blocks skip the call.
  Call& in_block(std::uint32_t block) { return set(step.block, block); }
  Call& within(std::chrono::nanoseconds limit) { return set(step.limit_ns, limit.count()); }
  /// The counter's value grows by this much each round.
  Call& per_round(std::uint64_t amount) { return set(step.value_per_round, amount); }
  /// Takes part, counter and channel from `jobs[team * per_team + round]`, in GPU memory.
  Call& for_each(const Job* jobs, std::uint32_t per_team = 0) {
    return set(step.jobs, jobs).set(step.jobs_per_team, per_team);
  }

  Step step;

 private:
  template <class Field>
  Call& set(Field& field, std::type_identity_t<Field> value) {
    field = value;
    return *this;
  }
};

inline Call put(const DeviceList& list, const Part& part = {}, const Counter& counter = {}) {
  return {{.action = Action::put_single, .list = list.handle(), .job = {part, counter}}};
}
inline Call put_all(const DeviceList& list, const Counter& counter = {}) {
  return {{.action = Action::put_multi, .list = list.handle(), .job = {{}, counter}}};
}
inline Call put_parts(const DeviceList& list, const Part* parts, std::uint32_t count, const Counter& counter = {}) {
  return {{.action = Action::put_multi_partial,
           .list = list.handle(),
           .job = {{}, counter},
           .parts = parts,
           .number = count}};
}
inline Call increment(const DeviceList& list, const Counter& counter) {
  return {{.action = Action::counter_inc, .list = list.handle(), .job = {{}, counter}}};
}

inline Call test_request(const DeviceList& list, std::uint32_t which = 1) {
  return {{.action = Action::test_request, .list = list.handle(), .request = which}};
}
/// Tests until the answer is no longer `pending`.
inline Call poll_request(const DeviceList& list) {
  return {{.action = Action::poll_request, .list = list.handle(), .request = 1}};
}
inline Call wait_request(const DeviceList& list, std::uint32_t which = 1) {
  return {{.action = Action::wait_request, .list = list.handle(), .request = which}};
}

/// Answers `failed` if the counter has another value.
inline Call read_counter(const DeviceCounters& counters, std::uint32_t index, std::uint64_t value) {
  return {{.action = Action::read_counter, .counters = counters.handle(), .value = value, .number = index}};
}
inline Call wait_counter(const DeviceCounters& counters, std::uint32_t index, std::uint64_t target) {
  return {{.action = Action::wait_counter, .counters = counters.handle(), .value = target, .number = index}};
}
inline Call reset_counter(const DeviceCounters& counters, std::uint32_t index) {
  return {{.action = Action::reset_counter, .counters = counters.handle(), .number = index}};
}

/// Answers `failed` unless the part is in `target`, which is GPU memory.
inline Call compare(const Region& source, const Region& target, const Part& part = {}) {
  return {{.action = Action::compare, .job = {part}, .original = source.data(), .bytes = target.data()}};
}
inline Call wipe(const Region& region) {
  return {{.action = Action::wipe, .bytes = region.data(), .value = region.size()}};
}

/// Lets `Plan::await_mark` return.
inline Call mark() { return {{.action = Action::mark}}; }
/// Waits for `Plan::let_go`.
inline Call hold() { return {{.action = Action::hold}}; }
inline Call rest(std::chrono::nanoseconds time) { return Call{{.action = Action::rest}}.within(time); }

}  // namespace weft::test
