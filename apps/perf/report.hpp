// Prints measurements as a table, as `ucx_perftest`'s CSV, or as JSON.
#pragma once

#include <span>

#include "common/way.hpp"
#include "perf/curve.hpp"
#include "perf/flags.hpp"
#include "perf/meter.hpp"

namespace weft::apps::perf {

/// What only the run itself could tell.
struct Findings {
  Way way;
  std::uint32_t channels = 0;  ///< That a kernel had.
};

class Report {
 public:
  explicit Report(const Output& output) : output_(output) {}

  /// Prints a line if one is due. Call it as often as is convenient.
  void progress(const Plan& run, const Meter& meter);
  /// The last line of a run, from the measurement of each pair.
  void result(const Plan& run, std::span<const Measurement> pairs, const Findings& findings);
  /// After the last run: a sweep's curve, unless the output is for a program.
  void finish(const Plan& plan) const;

 private:
  struct Figures;
  void print(const Plan& run, const Figures& figures, const Findings& findings);
  void print_heading(const Plan& run) const;
  void print_json(const Plan& run, const Figures& figures, const Findings& findings) const;

  Output output_;
  std::vector<CurvePoint> curve_;
  bool has_heading_ = false;
  std::chrono::steady_clock::time_point last_line_;
  std::uint64_t iterations_at_last_line_ = 0;
};

}  // namespace weft::apps::perf
