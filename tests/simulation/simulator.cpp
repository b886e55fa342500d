// Running events in the order of their times, and standing in for the clock.
#include "simulation/simulator.hpp"

#include <cstdlib>
#include <ctime>
#include <iostream>

namespace weft::simulation {
namespace {

/// A seed takes about a thousand steps, and a step reads the clock a few times.
constexpr std::uint64_t most_steps = 100'000;
constexpr unsigned most_clock_reads = 100'000;

constinit thread_local Simulator* running_simulator = nullptr;

Duration steady_time() {
  if (running_simulator != nullptr) return 1h + running_simulator->read_clock();
  timespec time{};
  ::clock_gettime(CLOCK_MONOTONIC, &time);
  return std::chrono::seconds{time.tv_sec} + Duration{time.tv_nsec};
}

}  // namespace

Simulator::Simulator(std::uint64_t seed, std::ostream* trace) : rng(seed), seed_(seed), trace_(trace) {
  running_simulator = this;
}

Simulator::~Simulator() { running_simulator = nullptr; }

Duration Simulator::read_clock() {
  require(++clock_reads_ < most_clock_reads, "a call hangs: it waits for time to pass");
  return now_;
}

void Simulator::run_next() {
  const auto event = events_.extract(events_.begin());
  now_ = event.key();
  event.mapped()();
}

void Simulator::run_for(Duration duration, const std::function<bool()>& is_enough) {
  const Duration end = now_ + duration;
  while (!is_enough || !is_enough()) {
    if (events_.empty() || events_.begin()->first >= end) {
      now_ = end;
      return;
    }
    run_next();
  }
}

void Simulator::run_out() {
  while (!events_.empty()) run_next();
}

void Simulator::begin_step() {
  clock_reads_ = 0;
  require(++step_ < most_steps, "the workers never come to rest");
}

void Simulator::reach_index(std::size_t index) {
  reached_.set(index);
  trace("  (", milestone_names[index], ")");
}

void Simulator::add_to(Coverage& reach) const {
  for (std::size_t index = 0; index < reach.size(); ++index) reach[index] += reached_[index] ? 1 : 0;
}

void Simulator::write(const std::string& line) { *trace_ << step_ << '\t' << now_.count() << " ns\t" << line << '\n'; }

void Simulator::give_up(const std::string& reason) {
  std::cout << "seed " << seed_ << ", step " << step_ << ": " << reason << '\n' << std::flush;
  std::_Exit(EXIT_FAILURE);
}

}  // namespace weft::simulation

// The linker takes this in place of the standard library's, so Weft needs no clock that can be exchanged.
// NOLINTNEXTLINE(bugprone-std-namespace-modification)
std::chrono::steady_clock::time_point std::chrono::steady_clock::now() noexcept {
  return time_point{weft::simulation::steady_time()};
}
