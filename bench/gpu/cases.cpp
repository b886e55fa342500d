// A case is one Google Benchmark, with its figures as counters. The tables are Markdown.
#include "cases.hpp"

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iostream>
#include <map>
#include <sstream>
#include <utility>
#include <vector>

#include "gpu.hpp"
#include "support/child.hpp"
#include "support/cpus.hpp"

namespace weft::bench {
namespace {

struct Report {
  bool has_heading = false;
  std::vector<std::string> rows, columns;
  std::map<std::pair<std::string, std::string>, double> cells;
  std::vector<std::string> failures;
};

Report& report() {
  static Report only;
  return only;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// At least three digits, and no exponent.
std::string text(double value) {
  std::ostringstream out;
  const double decimals = value > 0 ? std::clamp(2 - std::floor(std::log10(value)), 0.0, 6.0) : 0;
  out << std::fixed << std::setprecision(static_cast<int>(decimals)) << value;
  return out.str();
}

void add_once(std::vector<std::string>& names, const std::string& name) {
  if (std::ranges::find(names, name) == names.end()) names.push_back(name);
}

void record(const Case& entry, const Figures& figures) {
  if (entry.is_cell) {
    add_once(report().rows, entry.title);
    add_once(report().columns, entry.baseline);
    report().cells[{entry.title, entry.baseline}] = figures.weft;
    return;
  }
  if (!std::exchange(report().has_heading, true))
    std::cout << "\n| case | Weft | baseline | ratio |\n|---|---|---|---|\n";
  std::cout << "| " << entry.title << " | " << text(figures.weft) << ' ' << figures.unit << " | "
            << text(figures.baseline) << ", " << entry.baseline << " | " << text(figures.ratio) << " |\n"
            << std::flush;
}

void run(benchmark::State& state, const Case& entry) {
  try {
    unpin_this_thread();
    child::call([] { unpin_this_thread(); });
    record(entry, entry.run(state));
  } catch (const std::exception& error) {
    report().failures.push_back(entry.name);
    std::cerr << entry.name << " failed: " << error.what() << '\n';
    state.SkipWithError(error.what());
  }
}

}  // namespace

double median_seconds_of(unsigned runs, const std::function<void()>& function) {
  std::vector<double> times(runs);
  for (double& time : times) time = seconds_of(function);
  return median(times);
}

Figures compare(benchmark::State& state, Work work, const Timed& weft, const Timed& baseline) {
  weft();
  if (baseline) baseline();
  pin_this_thread(Role::caller);
  child::call([] { pin_this_thread(Role::peer_caller); });

  std::vector<double> weft_times, baseline_times;
  for ([[maybe_unused]] auto repetition : state) {
    state.SetIterationTime(weft_times.emplace_back(weft()));
    if (baseline) baseline_times.push_back(baseline());
  }

  const auto amount = static_cast<double>(work.amount);
  const bool is_latency = work.unit == Work::Unit::trips, is_bytes = work.unit == Work::Unit::bytes;
  const auto shown = [&](double seconds) {
    return is_latency ? seconds / amount * 1e6 : amount / seconds / (is_bytes ? 1e9 : 1e6);
  };
  const char* rate_unit = is_bytes ? "GB/s" : "M/s";
  Figures figures{.weft = shown(median(weft_times)), .unit = is_latency ? "µs" : rate_unit};
  state.SetLabel(figures.unit);
  state.counters["weft"] = figures.weft;
  if (baseline) {
    state.counters["baseline"] = figures.baseline = shown(median(baseline_times));
    state.counters["ratio"] = figures.ratio = median(baseline_times) / median(weft_times);
  }
  return figures;
}

void add(const Case& entry) {
  benchmark::RegisterBenchmark(entry.name.c_str(), [entry](benchmark::State& state) { run(state, entry); })
      ->Iterations(entry.repetitions)
      ->UseManualTime();
}

bool finish_report() {
  Report& all = report();
  if (!all.rows.empty()) {
    std::string heading = "\n| channels |", rule = "|---|";
    for (const std::string& column : all.columns) {
      heading += ' ' + column + ", M/s |";
      rule += "---|";
    }
    std::cout << heading << '\n' << rule << '\n';
  }
  for (const std::string& row : all.rows) {
    std::cout << "| " << row << " |";
    for (const std::string& column : all.columns)
      std::cout << ' ' << (all.cells.contains({row, column}) ? text(all.cells[{row, column}]) : "") << " |";
    std::cout << '\n';
  }
  if (!all.failures.empty()) std::cerr << all.failures.size() << " cases failed, first " << all.failures[0] << '\n';
  return all.failures.empty();
}

std::string size_text(std::uint64_t size) {
  if (size % mib == 0) return std::to_string(size / mib) + " MiB";
  return size % kib == 0 ? std::to_string(size / kib) + " KiB" : std::to_string(size) + " B";
}

}  // namespace weft::bench
