// The `weft` command: its subcommands and their flags.
#include <weft/context.hpp>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>

#include "demo.hpp"
#include "info.hpp"
#include "perf/perf.hpp"

namespace weft::apps {
namespace {

void add_info(CLI::App& app, InfoFlags& flags) {
  CLI::App& info = *app.add_subcommand("info", "Show the transports, the settings, or how a peer is reached");
  info.add_option("peer", flags.peer, "Connect to this listener, and explain the protocols chosen")
      ->type_name("HOST:PORT");
  info.add_flag("--settings", flags.settings, "List every setting, with its value and what it accepts");
  info.callback([&flags] { run_info(flags); });
}

void add_demo(CLI::App& app, bool& small) {
  CLI::App& demo = *app.add_subcommand("demo", "Move a KV cache, a message and a block between two processes");
  demo.add_flag("--small", small, "Move a sixteenth of the data");
  demo.callback([&small] { run_demo(small); });
}

void add_perf(CLI::App& app, perf::Flags& flags) {
  CLI::App& command = *app.add_subcommand("perf", "Measure latency, bandwidth and message rate");
  command.footer("Tests: " + perf::test_names());
  const auto option = [&](const char* name, std::optional<std::string>& value, const char* form, const char* help) {
    command.add_option_function<std::string>(
               name, [&value](const std::string& text) { value = text; }, help)
        ->type_name(form)
        ->take_last();
  };
  option("host", flags.host, "HOST", "The server to run against. Without it, serve one client");
  option("-t", flags.test, "TEST", "The test; ucp_ may be left out");
  option("-s", flags.sizes, "SIZES", "Bytes (8, 4k, 1M), or a scatter-gather list: a,b,c or SIZE:COUNT (8)");
  option("-n", flags.iterations, "COUNT", "Iterations (1000000; with a GPU, at most 10000)");
  option("-w", flags.warm_up, "COUNT", "Warm-up iterations (a tenth of -n, at most 10000)");
  option("-O", flags.window, "COUNT", "Operations in flight (by test and size)");
  option("-m", flags.memory_kinds, "KIND[,KIND]",
         "host or cuda: memory on the sending and the receiving side (host; cuda with -a)");
  option("-c", flags.cpus, "CPU[,CPU...]", "Pin this side's workers");
  option("-p", flags.port, "PORT", "The server's port; 0 picks one (13337)");
  option("-T", flags.pairs, "COUNT[:BLOCKS]", "Pairs of workers (1); with -a, threads in a block, and blocks");
  option("-E", flags.wait, "poll|sleep", "How workers wait (poll)");
  command.add_flag("-C", flags.wildcard, "Receive with a wildcard tag");
  command.add_flag("-U", flags.unexpected, "Post each receive only after its message has arrived");
  option("-R", flags.percentile, "RANK", "The latency percentile to report (50.0)");
  command.add_flag("-f", flags.final_only, "Print no progress lines");
  command.add_flag("-v", flags.csv, "Print CSV");
  command.add_flag("--json", flags.json, "Print a line of JSON for each size");
  option("--mode", flags.mode, "inline|threaded", "How workers are driven (inline)");
  option("--memory", flags.memory, "library|heap", "Context::allocate, or plain heap memory (library)");
  command.add_flag("--verify", flags.verify, "Check every payload");
  command.add_flag("--sweep", flags.sweep, "Run each power of two up to -s (64M)");
  command.add_flag("--local", flags.local, "Start the server too, on this machine");
  option("--bind", flags.bind, "ADDRESS", "The address that the server listens on (127.0.0.1)");
  option("-a", flags.accelerator, "cuda[:ID]", "Post from a kernel, on this GPU (0)");
  option("-L", flags.level, "LEVEL", "With -a: thread, warp, block or grid (thread)");
  option("-F", flags.flow_control, "COUNT", "With -a: posts for each one that takes a request (4)");
  option("-Y", flags.channels, "CHOICE", "With -a: single, random[:SEED] or per-thread (single)");
  command.callback([&flags] { perf::run(flags); });
}

int run(int argc, char** argv) {
  InfoFlags info_flags;
  perf::Flags perf_flags;
  bool small_demo = false;

  CLI::App app{"Weft moves bytes between processes, hosts and GPUs.", "weft"};
  app.set_version_flag("--version", "Weft " + std::string{version()});
  app.require_subcommand(0, 1);
  add_info(app, info_flags);
  add_perf(app, perf_flags);
  add_demo(app, small_demo);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {  // For help, or for the version.
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    throw std::invalid_argument{std::string{error.what()} + " (see --help)"};
  }
  if (app.get_subcommands().empty()) throw std::invalid_argument{"name a subcommand: info, perf or demo (see --help)"};
  if (!std::cout.flush()) throw std::runtime_error{"cannot write to standard output"};
  return 0;
}

}  // namespace
}  // namespace weft::apps

int main(int argc, char** argv) {
  try {
    return weft::apps::run(argc, argv);
  } catch (const std::exception& error) {
    std::string line = error.what();
    std::ranges::replace(line, '\n', ' ');
    std::cerr << "weft: " << line << '\n';
    return 1;
  }
}
