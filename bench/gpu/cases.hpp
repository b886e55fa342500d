// How a case is registered, measured beside its baseline, and reported.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>

namespace benchmark {
class State;
}

namespace weft::bench {

/// Runs once, and gives the seconds that it took.
using Timed = std::function<double()>;

template <class Function>
double seconds_of(const Function& function) {
  const auto start = std::chrono::steady_clock::now();
  function();
  return std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count();
}

/// For work so short that its first run pays for the GPU's switch from the other process.
double median_seconds_of(unsigned runs, const std::function<void()>& function);

/// How much one run does, which says how its time is shown.
struct Work {
  enum class Unit : std::uint8_t { bytes, operations, trips } unit;
  std::uint64_t amount;
};

/// The medians. A case without a baseline has 0 for it.
struct Figures {
  double weft = 0;
  double baseline = 0;
  double ratio = 0;  ///< Above 1, Weft is ahead.
  const char* unit = "";
};

/// Warms both up, pins the two processes, and then runs each once for every iteration of the benchmark.
Figures compare(benchmark::State& state, Work work, const Timed& weft, const Timed& baseline = {});

struct Case {
  std::string name;      ///< For `--benchmark_filter`.
  std::string title;     ///< Its row.
  std::string baseline;  ///< What it is compared with, or for a cell, its column.
  std::function<Figures(benchmark::State&)> run;
  bool is_cell = false;  ///< It belongs to the channel table, and has no baseline.
  unsigned repetitions = 5;
};
void add(const Case& entry);

/// Rows are printed as their cases finish, so this adds only the channel table and the failures. False if there are
/// any.
bool finish_report();

/// Such as "576 B" or "32 KiB".
std::string size_text(std::uint64_t size);

void add_page_cases();
void add_kernel_put_cases();
void add_queue_cases();
void add_message_cases();

}  // namespace weft::bench
