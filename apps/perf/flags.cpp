// Turns the text of each flag into a value. What the values may be together is for `Plan::check`.
#include "perf/flags.hpp"

#include <sched.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <limits>
#include <stdexcept>

namespace weft::apps::perf {
namespace {

constexpr std::uint16_t default_port = 13337;

[[noreturn]] void refuse(std::string_view flag, std::string_view value, const std::string& why) {
  throw std::invalid_argument{std::string{flag} + " '" + std::string{value} + "': " + why};
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t end = 0; (end = text.find(separator)) != std::string_view::npos; text.remove_prefix(end + 1)) {
    parts.push_back(text.substr(0, end));
  }
  parts.push_back(text);
  return parts;
}

std::optional<std::uint64_t> whole_number(std::string_view text) {
  std::uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc{} && end == text.data() + text.size() ? std::optional{value} : std::nullopt;
}

std::uint64_t number(std::string_view flag, std::string_view text, std::uint64_t least, std::uint64_t most) {
  const auto value = whole_number(text);
  if (!value || *value < least || *value > most) {
    refuse(flag, text, "expected a whole number from " + std::to_string(least) + " to " + std::to_string(most));
  }
  return *value;
}

/// True for the second of two choices.
bool choice(std::string_view flag, const std::optional<std::string>& text, const std::string& first,
            const std::string& second) {
  if (text && *text != first && *text != second) refuse(flag, *text, "expected " + first + " or " + second);
  return text == second;
}

std::uint64_t size_in_bytes(std::string_view text) {
  const std::size_t digits = std::min(text.find_first_not_of("0123456789"), text.size());
  std::string unit{text.substr(digits)};
  for (char& letter : unit) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const auto count = whole_number(text.substr(0, digits));
  int shift = 0;
  for (const std::string prefix : {"", "k", "m", "g"}) {
    if (count && (unit == prefix || unit == prefix + "b" || (shift > 0 && unit == prefix + "ib"))) {
      if (*count > Plan::max_bytes >> shift) refuse("-s", text, "the most is 1 TiB");
      return *count << shift;
    }
    shift += 10;
  }
  refuse("-s", text, "expected a size such as 8, 4k or 1M");
}

std::vector<std::uint64_t> read_sizes(std::string_view text) {
  std::vector<std::uint64_t> sizes;
  for (const std::string_view entry : split(text, ',')) {
    const std::size_t colon = entry.find(':');
    const std::uint64_t count =
        colon == std::string_view::npos ? 1 : number("-s count", entry.substr(colon + 1), 1, Plan::max_elements);
    if (sizes.size() + count > Plan::max_elements) {
      refuse("-s", text, "the most is " + std::to_string(Plan::max_elements) + " elements");
    }
    sizes.insert(sizes.end(), count, size_in_bytes(entry.substr(0, colon)));
  }
  return sizes;
}

std::vector<int> read_cpus(std::string_view text) {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::vector<int> cpus;
  for (const std::string_view entry : split(text, ',')) {
    const std::uint64_t cpu = number("-c", entry, 0, CPU_SETSIZE - 1);
    if (!CPU_ISSET(cpu, &allowed)) refuse("-c", entry, "this process may not run on that CPU");
    cpus.push_back(static_cast<int>(cpu));
  }
  return cpus;
}

std::string read_host(std::string_view flag, const std::string& host) {
  const auto colons = std::ranges::count(host, ':');
  if (host.empty() || colons == 1 || host.find("]:") != std::string::npos) {
    refuse(flag, host, "expected a name or an address alone; the port goes in -p");
  }
  return colons > 1 && !host.starts_with('[') ? '[' + host + ']' : host;
}

}  // namespace

void refuse_cuda(const Flags& flags) {
  const std::string no_cuda = "this build has no CUDA support";
  if (flags.accelerator) refuse("-a", *flags.accelerator, no_cuda);
  if (flags.level) refuse("-L", *flags.level, no_cuda);
  if (flags.flow_control) refuse("-F", *flags.flow_control, no_cuda);
  if (flags.channels) refuse("-Y", *flags.channels, no_cuda);
  if (flags.pairs && split(*flags.pairs, ':').size() > 1) {
    refuse("-T", *flags.pairs, "blocks are for kernels, and " + no_cuda);
  }
  if (!flags.memory_kinds) return;
  const auto kinds = split(*flags.memory_kinds, ',');
  for (const std::string_view kind : kinds) {
    if (kind.starts_with("cuda")) refuse("-m", *flags.memory_kinds, no_cuda);
    if (kind != "host" || kinds.size() > 2) refuse("-m", *flags.memory_kinds, "expected host or cuda, or one a side");
  }
}

Place read_place(const Flags& flags) {
  if (flags.host && flags.local) refuse("HOST", *flags.host, "--local starts its own server");
  if (flags.bind && (flags.host || flags.local)) refuse("--bind", *flags.bind, "only a server takes it");
  Place place{.host = "127.0.0.1", .port = flags.local ? std::uint16_t{0} : default_port, .cpus = {}};
  if (flags.host) place.host = read_host("HOST", *flags.host);
  if (flags.bind) place.host = read_host("--bind", *flags.bind);
  if (flags.port) {
    place.port = static_cast<std::uint16_t>(
        number("-p", *flags.port, flags.host ? 1 : 0, std::numeric_limits<std::uint16_t>::max()));
  }
  if (flags.cpus) {
    place.cpus = read_cpus(*flags.cpus);
    if (flags.local && place.cpus.size() % 2 != 0) {
      refuse("-c", *flags.cpus, "with --local, name a CPU for the server and one for the client, as in 0,1");
    }
  }
  return place;
}

Plan read_plan(const Flags& flags) {
  if (!flags.test) throw std::invalid_argument{"name a test with -t: " + test_names()};
  const auto test = find_test(*flags.test);
  if (!test) refuse("-t", *flags.test, "expected one of " + test_names());

  Plan plan;
  plan.test_index = *test;
  const std::string sizes = flags.sizes.value_or(flags.sweep ? "64M" : "8");
  plan.sizes = read_sizes(sizes);
  plan.list = sizes.find_first_of(",:") != std::string::npos;
  plan.iterations =
      number("-n", flags.iterations.value_or(flags.sweep ? "100000" : "1000000"), 0, Plan::max_iterations);
  plan.warm_up = flags.warm_up ? number("-w", *flags.warm_up, 0, Plan::max_iterations)
                               : std::min<std::uint64_t>((plan.iterations + 9) / 10, 10'000);
  plan.window = number("-O", flags.window.value_or("0"), 0, Plan::max_window);
  plan.pairs = number("-T", flags.pairs.value_or("1"), 1, Plan::max_pairs);
  plan.sleep = choice("-E", flags.wait, "poll", "sleep");
  plan.threaded = choice("--mode", flags.mode, "inline", "threaded");
  plan.heap = choice("--memory", flags.memory, "library", "heap");
  plan.wildcard = flags.wildcard;
  plan.unexpected = flags.unexpected;
  plan.verify = flags.verify;
  plan.sweep = flags.sweep;
  plan.check();
  return plan;
}

Output read_output(const Flags& flags) {
  if (flags.csv && flags.json) throw std::invalid_argument{"-v and --json: choose one format"};
  Output output;
  if (flags.csv) output.format = Format::csv;
  if (flags.json) output.format = Format::json;
  output.progress = !flags.final_only && !flags.json && !flags.sweep;
  if (flags.percentile) {
    char* end = nullptr;
    output.percentile = std::strtod(flags.percentile->c_str(), &end);
    const bool in_range = output.percentile >= 0 && output.percentile <= 100;  // False for NaN too.
    if (flags.percentile->empty() || *end != '\0' || !in_range) {
      refuse("-R", *flags.percentile, "expected a number from 0 to 100");
    }
  }
  return output;
}

}  // namespace weft::apps::perf
