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

/// One value for both sides, or one for each.
std::array<std::string_view, 2> read_sides(std::string_view flag, std::string_view text, const std::string& expected) {
  const auto parts = split(text, ',');
  if (parts.size() > 2) refuse(flag, text, expected);
  return {parts.front(), parts.back()};
}

void read_memory_kinds(std::string_view text, Plan& plan) {
  const std::string expected = "expected host or cuda, or one a side";
  const auto kinds = read_sides("-m", text, expected);
  for (const std::string_view kind : kinds) {
    if (kind != "host" && kind != "cuda") refuse("-m", text, expected);
  }
  // As in UCX's tool the first is the kind of the buffer that an operation is posted with, which a read fills.
  const bool reads = plan.test().operation == Operation::get;
  plan.source_on_gpu = kinds[reads ? 1 : 0] == "cuda";
  plan.target_on_gpu = kinds[reads ? 0 : 1] == "cuda";
}

void read_gpus(std::string_view text, Plan& plan) {
  const std::string expected = "expected cuda or cuda:ID, or one a side";
  const auto read = [&](std::string_view gpu) {
    const auto parts = split(gpu, ':');
    if (parts[0] != "cuda" || parts.size() > 2) refuse("-a", text, expected);
    return parts.size() == 1 ? 0 : number("-a id", parts[1], 0, Plan::max_gpu);
  };
  const auto gpus = read_sides("-a", text, expected);
  plan.client_gpu = read(gpus[0]);
  plan.server_gpu = read(gpus[1]);
}

template <class Enum>
std::optional<Enum> named(std::span<const std::string_view> names, std::string_view text) {
  const auto found = std::ranges::find(names, text);
  return found == names.end() ? std::nullopt : std::optional{static_cast<Enum>(found - names.begin())};
}

Posting read_posting(const Flags& flags) {
  Posting posting;
  if (flags.level) {
    const auto level = named<Level>(level_names, *flags.level);
    if (!level) refuse("-L", *flags.level, "expected thread, warp, block or grid");
    posting.level = *level;
  }
  if (posting.level != Level::thread) posting.threads = posting.level == Level::warp ? Posting::warp_size : 256;
  if (flags.pairs) {
    const auto parts = split(*flags.pairs, ':');
    if (parts.size() > 2) refuse("-T", *flags.pairs, "expected THREADS or THREADS:BLOCKS");
    posting.threads = static_cast<std::uint32_t>(number("-T threads", parts[0], 1, Plan::max_threads));
    if (parts.size() > 1)
      posting.blocks = static_cast<std::uint32_t>(number("-T blocks", parts[1], 1, Plan::max_blocks));
  }
  if (flags.flow_control) {
    posting.flow_window = static_cast<std::uint32_t>(number("-F", *flags.flow_control, 1, Plan::max_window));
  }
  if (flags.channels) {
    const auto parts = split(*flags.channels, ':');
    const auto chosen = named<ChannelChoice>(channel_choice_names, parts[0]);
    if (!chosen || parts.size() > (chosen == ChannelChoice::random ? 2 : 1)) {
      refuse("-Y", *flags.channels, "expected single, random, random:SEED or per-thread");
    }
    posting.channel_choice = *chosen;
    if (parts.size() > 1) posting.seed = number("-Y seed", parts[1], 0, std::numeric_limits<std::uint64_t>::max());
  }
  return posting;
}

void refuse_kernel_flags(const Flags& flags) {
  const std::string why = "this is for kernels, so it needs -a cuda";
  if (flags.level) refuse("-L", *flags.level, why);
  if (flags.flow_control) refuse("-F", *flags.flow_control, why);
  if (flags.channels) refuse("-Y", *flags.channels, why);
  if (flags.pairs && split(*flags.pairs, ':').size() > 1) refuse("-T", *flags.pairs, why);
}

/// Every poster of a kernel takes a buffer of the size.
std::string default_sizes(const Plan& plan) {
  if (!plan.sweep) return "8";
  if (!plan.from_kernel) return "64M";
  return std::to_string(std::min<std::uint64_t>(1 << 20, (256 << 20) / plan.posters()));
}

/// For a run of a few seconds at most. Two processes take turns on a GPU, at up to 2 ms a turn.
std::uint64_t default_iterations(const Plan& plan, bool is_local) {
  if (!plan.uses_gpu()) return plan.sweep ? 100'000 : 1'000'000;
  std::uint64_t count = plan.test().shape == Shape::stream ? 10'000 : 2'000;
  if (plan.from_kernel && plan.ping_pong()) count = is_local ? 10'000 : 500;
  return plan.sweep ? count / 10 : std::min(count, plan.modest_iterations());
}

}  // namespace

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
  plan.sweep = flags.sweep;
  plan.from_kernel = flags.accelerator.has_value();
  if (plan.from_kernel) {
    read_gpus(*flags.accelerator, plan);
    plan.posting = read_posting(flags);
  } else {
    refuse_kernel_flags(flags);
    plan.pairs = number("-T", flags.pairs.value_or("1"), 1, Plan::max_pairs);
  }
  read_memory_kinds(flags.memory_kinds.value_or(plan.from_kernel ? "cuda" : "host"), plan);
  const std::string sizes = flags.sizes.value_or(default_sizes(plan));
  plan.sizes = read_sizes(sizes);
  plan.list = sizes.find_first_of(",:") != std::string::npos;
  plan.iterations = flags.iterations ? number("-n", *flags.iterations, 0, Plan::max_iterations)
                                     : default_iterations(plan, flags.local);
  plan.warm_up = flags.warm_up ? number("-w", *flags.warm_up, 0, Plan::max_iterations)
                               : std::min<std::uint64_t>((plan.iterations + 9) / 10, 10'000);
  plan.window = number("-O", flags.window.value_or("0"), 0, Plan::max_window);
  plan.sleep = choice("-E", flags.wait, "poll", "sleep");
  plan.threaded = choice("--mode", flags.mode, "inline", "threaded");
  plan.heap = choice("--memory", flags.memory, "library", "heap");
  plan.wildcard = flags.wildcard;
  plan.unexpected = flags.unexpected;
  plan.verify = flags.verify;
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
