// The command line of `weft perf` as typed, and what it comes to once checked.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "perf/plan.hpp"

namespace weft::apps::perf {

struct Flags {
  std::optional<std::string> host, bind, port, cpus;
  std::optional<std::string> test, sizes, iterations, warm_up, window, pairs, wait, mode, memory, percentile;
  std::optional<std::string> memory_kinds, accelerator, level, flow_control, channels;
  bool wildcard = false, unexpected = false, verify = false, sweep = false;
  bool final_only = false, csv = false, json = false, local = false;
};

/// Where one side listens or connects, and where its workers run.
struct Place {
  std::string host;  ///< An IPv6 address is in brackets.
  std::uint16_t port = 0;
  std::vector<int> cpus;

  [[nodiscard]] std::string address(std::uint16_t at_port) const { return host + ':' + std::to_string(at_port); }
  [[nodiscard]] std::optional<int> cpu_of(std::size_t pair) const {
    return cpus.empty() ? std::nullopt : std::optional{cpus[pair % cpus.size()]};
  }
};

enum class Format : std::uint8_t { table, csv, json };

struct Output {
  Format format = Format::table;
  bool progress = true;
  double percentile = 50;
};

/// Each of these throws an error that names the flag at fault.
Place read_place(const Flags& flags);
Plan read_plan(const Flags& flags);
Output read_output(const Flags& flags);

}  // namespace weft::apps::perf
