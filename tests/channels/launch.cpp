// Filling in scripts, and reading their reports.
#include "channels/launch.hpp"

#include "channels/machine.hpp"
#include "support/wait.hpp"

#include <array>
#include <atomic>
#include <cstdlib>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <thread>

namespace weft::test {
namespace {

constexpr std::array action_names{
    "put_single",   "put_multi",    "put_multi_partial", "counter_inc", "test_request", "poll_request", "wait_request",
    "read_counter", "wait_counter", "reset_counter",     "compare",     "wipe",         "mark",         "hold",
    "rest"};
static_assert(action_names.size() == static_cast<std::size_t>(Action::rest) + 1);

Report* fresh_report() {
  constexpr std::size_t count = 16;  // More than any case has plans at once.
  static auto* const reports = static_cast<Report*>(machine::allocate_shared(count * sizeof(Report)));
  static std::size_t next = 0;
  return &(reports[next++ % count] = {});
}

std::uint64_t load(std::uint64_t& word) { return std::atomic_ref{word}.load(); }

}  // namespace

const char* name_of(Level level) {
  return std::array{"thread", "warp", "block", "grid"}.at(static_cast<std::size_t>(level));
}

Plan::Plan(const Calls& calls, std::uint32_t rounds) {
  if (calls.size() > Report::max_steps) throw std::length_error("the script has too many steps");
  for (const Call& call : calls) script_.steps[script_.count++] = call.step;
  script_.rounds = rounds;
  script_.report = fresh_report();
}

bool Plan::has_marked() const { return load(script_.report->marks) != 0; }

void Plan::await_mark() const {
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  while (!has_marked()) {
    if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("no team came to its mark" + faults());
    std::this_thread::sleep_for(100us);
  }
}

void Plan::let_go() const { std::atomic_ref{script_.report->permits}.fetch_add(1); }

std::string Plan::faults() const {
  std::ostringstream text;
  for (std::uint32_t index = 0; index < script_.count; ++index) {
    Report::Fault& fault = script_.report->faults[index];
    if (load(fault.is_set) == 0) continue;
    const Step& step = script_.steps[index];
    text << "\n  step " << index << " (" << action_names.at(static_cast<std::size_t>(step.action)) << ") answered \""
         << device::name(static_cast<Status>(load(fault.status))) << "\" to team " << load(fault.team) << " in round "
         << load(fault.round) << " of " << script_.rounds << "; right is";
    for (std::uint32_t status = 0; status <= static_cast<std::uint32_t>(Status::failed); ++status) {
      if ((step.allowed >> status & 1U) != 0) text << " \"" << device::name(static_cast<Status>(status)) << '"';
    }
    if (step.action == Action::read_counter) text << "; the counter was " << load(fault.value);
    if (step.action == Action::compare) text << "; byte " << load(fault.value) << " of the part is wrong";
  }
  return text.str();
}

::testing::AssertionResult Plan::went_well(std::uint64_t runs) const {
  if (const std::string text = faults(); !text.empty()) return ::testing::AssertionFailure() << text;
  if (const std::uint64_t seen = load(script_.report->runs); seen != runs)
    return ::testing::AssertionFailure() << "the kernel ran " << seen << " times, not " << runs;
  return ::testing::AssertionSuccess();
}

Launch::Launch(const Shape& shape, const Calls& calls, std::uint32_t rounds)
    : Plan(calls, rounds),
      shape_(shape),
      end_(std::async(std::launch::async, [this] { machine::play(shape_, script()); })) {}

void Launch::await_end() const {
  if (!end_.valid() || end_.wait_for(2 * patience) == std::future_status::ready) return;
  // Nothing can stop a kernel but the end of its process.
  std::cout << "a kernel hangs: " << went_well().message() << std::endl;  // NOLINT(performance-avoid-endl)
  std::abort();
}

::testing::AssertionResult Launch::finish() {
  await_end();
  end_.get();
  return went_well() << "\n  in " << shape_.blocks << " blocks of " << shape_.threads << " threads, at "
                     << name_of(shape_.level) << " level";
}

::testing::AssertionResult plays(const Shape& shape, const Calls& calls, std::uint32_t rounds) {
  return Launch{shape, calls, rounds}.finish();
}

}  // namespace weft::test
