// The arithmetic behind each column, and the three formats. Numbers are plain decimals, never exponents.
#include "perf/report.hpp"

#include <algorithm>
#include <array>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <utility>

namespace weft::apps::perf {
namespace {

using Seconds = std::chrono::duration<double>;

std::string decimal(double value, int places) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(places) << value;
  return text.str();
}

/// `50.0`, as UCX's tool has it, and more places only where they are needed.
std::string rank_text(double rank) {
  std::string text = decimal(rank, 4);
  while (text.ends_with('0') && !text.ends_with(".0")) text.pop_back();
  return text;
}

/// A run with no iterations, or too short to time, reports zeros.
double ratio(double amount, double per) { return per > 0 ? amount / per : 0; }

/// A round trip is two messages: its latency is halved, and both count towards bandwidth and rate.
double messages_per_iteration(const Plan& run) { return run.ping_pong() ? 2 : 1; }

/// The time that `rank` percent of the iterations stayed within.
double percentile(std::vector<Sample> samples, double rank) {
  std::ranges::sort(samples, {}, &Sample::time);
  double total = 0;
  for (const Sample& sample : samples) total += static_cast<double>(sample.iterations);
  double covered = 0;
  for (const Sample& sample : samples) {
    covered += static_cast<double>(sample.iterations);
    if (covered * 100 >= total * rank) return sample.time;
  }
  return 0;
}

struct Speed {
  /// `iterations` is the sum over all pairs, which run side by side, as the posters of a kernel do.
  Speed(const Plan& run, std::uint64_t iterations, Seconds time) {
    const double messages = static_cast<double>(iterations) * messages_per_iteration(run);
    latency_us = ratio(time.count() * static_cast<double>(run.pairs), messages) * 1e6;
    messages_per_s = ratio(messages * static_cast<double>(run.posters()), time.count());
    mib_per_s = messages_per_s * static_cast<double>(run.bytes()) / (1 << 20);
  }

  double latency_us;
  double messages_per_s;
  double mib_per_s;
};

constexpr std::size_t column_count = 8;
using Columns = std::array<std::string, column_count>;

void print_line(Format format, const Plan& run, const std::string& size, const Columns& columns, const Way& way) {
  constexpr std::array<int, column_count> widths{12, 12, 12, 12, 13, 14, 14, 14};
  const bool csv = format == Format::csv;
  if (run.sweep) std::cout << std::setw(csv ? 0 : 10) << size << (csv ? "," : " ");
  for (std::size_t column = 0; column < column_count; ++column) {
    if (column > 0) std::cout << (csv ? ',' : ' ');
    std::cout << std::setw(csv ? 0 : widths[column]) << columns[column];
  }
  if (!csv && !way.protocol.empty()) std::cout << "  " << way.protocol << ", " << way.route;
  std::cout << '\n';
}

const char* mode_name(const Plan& run) { return run.threaded ? "threaded" : "inline"; }
const char* memory_name(const Plan& run) { return run.heap ? "heap" : "library"; }
const char* wait_name(const Plan& run) { return run.sleep ? "sleep" : "poll"; }
const char* kind_name(bool on_gpu) { return on_gpu ? "cuda" : "host"; }
std::string_view level_name(const Posting& posting) { return level_names.at(static_cast<std::size_t>(posting.level)); }
std::string_view choice_name(const Posting& posting) {
  return channel_choice_names.at(static_cast<std::size_t>(posting.channel_choice));
}

void print_posting(const Posting& posting) {
  std::cout << ", kernel of " << posting.threads << ':' << posting.blocks << " threads:blocks, " << level_name(posting)
            << " level, flow control " << posting.flow_window << ", channel " << choice_name(posting);
  if (posting.channel_choice == ChannelChoice::random) std::cout << ':' << posting.seed;
}

}  // namespace

struct Report::Figures {
  std::uint64_t iterations;
  double percentile_s;  // Of an iteration.
  Speed recent;
  Speed overall;

  [[nodiscard]] double percentile_us(const Plan& run) const { return percentile_s / messages_per_iteration(run) * 1e6; }
};

void Report::progress(const Plan& run, const Meter& meter) {
  if (!output_.progress || run.pairs > 1) return;
  if (std::chrono::steady_clock::now() - std::max(last_line_, meter.started()) < std::chrono::seconds{1}) return;

  const Measurement so_far = meter.read();
  print(run,
        {so_far.iterations, percentile(so_far.samples, output_.percentile),
         Speed{run, so_far.iterations - iterations_at_last_line_, so_far.end - std::max(last_line_, so_far.start)},
         Speed{run, so_far.iterations, so_far.end - so_far.start}},
        {});
  last_line_ = so_far.end;
  iterations_at_last_line_ = so_far.iterations;
}

void Report::result(const Plan& run, std::span<const Measurement> pairs, const Findings& findings) {
  Measurement all = pairs.front();
  for (const Measurement& pair : pairs.subspan(1)) {
    all.start = std::min(all.start, pair.start);
    all.end = std::max(all.end, pair.end);
    all.iterations += pair.iterations;
    all.samples.insert(all.samples.end(), pair.samples.begin(), pair.samples.end());
  }
  const Speed speed{run, all.iterations, all.end - all.start};
  print(run, {all.iterations, percentile(std::move(all.samples), output_.percentile), speed, speed}, findings);
  curve_.push_back({run.bytes(), run.ping_pong() ? speed.latency_us : speed.mib_per_s,
                    findings.way.protocol + ", " + findings.way.route});
}

void Report::finish(const Plan& plan) const {
  if (!plan.sweep || output_.format != Format::table) return;
  std::cout << '\n'
            << (plan.ping_pong() ? draw_curve("overall us", Scale::logarithmic, curve_)
                                 : draw_curve("overall MiB/s", Scale::linear, curve_));
}

void Report::print(const Plan& run, const Figures& figures, const Findings& findings) {
  if (output_.format == Format::json) {
    print_json(run, figures, findings);
  } else {
    if (!std::exchange(has_heading_, true)) print_heading(run);
    const int places = output_.format == Format::csv ? 3 : 0;  // Programs get more than people do.
    print_line(output_.format, run, std::to_string(run.bytes()),
               {std::to_string(figures.iterations), decimal(figures.percentile_us(run), places + 3),
                decimal(figures.recent.latency_us, places + 3), decimal(figures.overall.latency_us, places + 3),
                decimal(figures.recent.mib_per_s, places + 2), decimal(figures.overall.mib_per_s, places + 2),
                decimal(figures.recent.messages_per_s, places), decimal(figures.overall.messages_per_s, places)},
               findings.way);
  }
  std::cout.flush();
}

void Report::print_heading(const Plan& run) const {
  const std::string rank = rank_text(output_.percentile);
  if (output_.format == Format::csv) {
    print_line(Format::csv, run, "size",
               {"iterations", rank + "_percentile_lat", "avg_lat", "overall_lat", "avg_bw", "overall_bw", "avg_mr",
                "overall_mr"},
               {});
    return;
  }
  std::cout << run.test().name;
  if (!run.sweep) {
    std::cout << ", " << run.bytes() << " bytes";
    if (run.list) std::cout << " in " << run.sizes.size() << " elements";
    std::cout << ", window " << run.window;
  }
  if (run.pairs > 1) std::cout << ", " << run.pairs << " pairs";
  if (run.from_kernel) print_posting(run.posting);
  std::cout << ", " << mode_name(run) << ", " << wait_name(run) << ", ";
  if (run.uses_gpu()) std::cout << (run.source_on_gpu ? "cuda" : memory_name(run)) << " to ";
  std::cout << (run.target_on_gpu ? "cuda" : memory_name(run)) << " memory" << (run.verify ? ", verifying\n" : "\n");
  print_line(
      Format::table, run, "bytes",
      {"iterations", rank + "% us", "avg us", "overall us", "avg MiB/s", "overall MiB/s", "avg msg/s", "overall msg/s"},
      {"protocol", "route"});
}

void Report::print_json(const Plan& run, const Figures& figures, const Findings& findings) const {
  char separator = '{';
  const auto field = [&](std::string_view name, const auto& value) {
    std::cout << std::exchange(separator, ',') << '"' << name << "\":" << value;
  };
  field("test", std::quoted(run.test().name));
  field("size", run.bytes());
  field("elements", run.sizes.size());
  field("iterations", figures.iterations);
  field("warm_up", run.warm_up);
  field("window", run.window);
  field("pairs", run.pairs);
  field("mode", std::quoted(mode_name(run)));
  field("wait", std::quoted(wait_name(run)));
  field("memory", std::quoted(memory_name(run)));
  field("verified", run.verify ? "true" : "false");
  field("protocol", std::quoted(findings.way.protocol));
  field("route", std::quoted(findings.way.route));
  field("percentile", rank_text(output_.percentile));
  field("percentile_latency_us", decimal(figures.percentile_us(run), 6));
  field("latency_us", decimal(figures.overall.latency_us, 6));
  field("mib_per_s", decimal(figures.overall.mib_per_s, 5));
  field("messages_per_s", decimal(figures.overall.messages_per_s, 3));
  if (run.uses_gpu()) {
    field("source_memory", std::quoted(kind_name(run.source_on_gpu)));
    field("target_memory", std::quoted(kind_name(run.target_on_gpu)));
  }
  if (run.from_kernel) {
    field("level", std::quoted(level_name(run.posting)));
    field("threads", run.posting.threads);
    field("blocks", run.posting.blocks);
    field("posters", run.posters());
    field("flow_control", run.posting.flow_window);
    field("channel_choice", std::quoted(choice_name(run.posting)));
    field("seed", run.posting.seed);
    field("channels", findings.channels);
  }
  std::cout << "}\n";
}

}  // namespace weft::apps::perf
