// Registers, pins and times the cases. A wrong result ends the run.
#include "limits/limits.hpp"

#include <iostream>
#include <stdexcept>
#include <thread>

#include "support/child.hpp"
#include "support/cpus.hpp"

namespace weft::bench {

void add_case(const std::string& name, const std::function<void(benchmark::State&)>& run) {
  benchmark::RegisterBenchmark(name.c_str(), run)->UseRealTime();
}

void add_cases(const std::string& name, const std::vector<std::size_t>& sizes,
               const std::function<void(benchmark::State&, std::size_t)>& run) {
  for (const std::size_t size : sizes) {
    add_case(name + "/" + std::to_string(size), [=](benchmark::State& state) { run(state, size); });
  }
}

std::vector<std::size_t> powers_of_two(std::size_t first, std::size_t last) {
  std::vector<std::size_t> sizes;
  for (std::size_t size = first; size <= last; size *= 2) sizes.push_back(size);
  return sizes;
}

void time_stream(benchmark::State& state, std::size_t size, const std::function<void(std::uint64_t)>& work) {
  while (state.KeepRunningBatch(state.max_iterations)) work(static_cast<std::uint64_t>(state.max_iterations));
  state.SetItemsProcessed(state.iterations());
  state.SetBytesProcessed(state.iterations() * static_cast<std::int64_t>(size));
}

void time_round_trips(benchmark::State& state, std::uint64_t trips, const std::function<void()>& work) {
  const auto ways = static_cast<benchmark::IterationCount>(2 * trips);
  std::vector<double> seconds;
  while (state.KeepRunningBatch(ways)) seconds.push_back(seconds_of(work));
  state.counters["one_way_us"] = median(seconds) * 1e6 / static_cast<double>(ways);
}

void on_two_cores(const std::function<void()>& first, const std::function<void()>& second) {
  const std::vector<int> cpus = allowed_cpus();
  // A thread starts on its maker's CPU. So the maker moves away, lest the thread wait there for a turn.
  confine_this_thread({cpus[1]});
  const std::jthread partner{second};
  confine_this_thread({cpus[0]});
  first();
}

}  // namespace weft::bench

int main(int count, char** arguments) try {
  using namespace weft::bench;
  benchmark::Initialize(&count, arguments);
  if (benchmark::ReportUnrecognizedArguments(count, arguments)) return 2;
  const std::vector<int> cpus = allowed_cpus();
  if (cpus.size() < 2) throw std::runtime_error{"the cases need two CPUs, and this process may use only one"};
  child::spawn();
  child::call([cpu = cpus[1]] { confine_this_thread({cpu}); });
  confine_this_thread({cpus[0]});

  add_line_cases();
  add_copy_cases();
  add_ring_cases();
  add_pull_cases();
  add_socket_cases();
  return benchmark::RunSpecifiedBenchmarks() == 0 ? 2 : 0;
} catch (const std::exception& error) {
  std::cerr << "weft_limits: " << error.what() << '\n';
  return 1;
}
