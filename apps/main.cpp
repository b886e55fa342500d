// The `weft` command: its subcommands and their flags.
#include <weft/context.hpp>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>

#include "block/block.hpp"
#include "check/check.hpp"
#include "cp/cp.hpp"
#include "demo.hpp"
#include "info.hpp"
#include "kv/kv.hpp"
#include "perf/manual.hpp"
#include "perf/perf.hpp"
#include "secret.hpp"

namespace weft::apps {
namespace {

void add_info(CLI::App& app, InfoFlags& flags) {
  CLI::App& info = *app.add_subcommand("info", "Show the transports, the settings, or how a peer is reached");
  info.add_option("peer", flags.peer, "Connect to this listener, and explain the protocols chosen")
      ->type_name("HOST:PORT");
  info.add_flag("--settings", flags.settings, "List every setting, with its value and what it accepts");
  info.callback([&flags] { run_info(flags); });
}

void add_check(CLI::App& app, check::Flags& flags) {
  CLI::App& command = *app.add_subcommand("check", "Verify every operation between two hosts, and write one report");
  command.footer(
      "On one host:  weft check --listen 0.0.0.0\n"
      "On another:   weft check server1\n\n"
      "Each step is a run of `weft perf`, on host memory and on the first GPU of CUDA_VISIBLE_DEVICES, and on a port\n"
      "that the server picks. Speeds are compared with perftest's and UCX's where both hosts have those in their "
      "PATH.\n"
      "Those tools need no secret, and listen on all the server's addresses during their steps. Between hosts that\n"
      "both have verbs or fabric, an operation that goes by tcp has failed.");
  command.add_option("server", flags.server, "The host that listens")->type_name("HOST[:PORT]");
  command.add_option("--listen", flags.listen, "Serve one run (on port 13340)")->type_name("HOST[:PORT]");
  command.add_option("--report", flags.report, "Where to write the report (weft-check.txt)")->type_name("FILE");
  command.add_flag("--quick", flags.quick, "Run a few iterations only, as for a device in software");
  command.callback([&flags] { check::run(flags); });
}

void add_secret(CLI::App& app, std::string& path) {
  CLI::App& command = *app.add_subcommand("secret", "Make a secret, which lets hosts or users connect to each other");
  command.add_option("file", path, "A new file, for WEFT_SECRET_FILE")->required();
  command.callback([&path] { make_secret(path); });
}

void add_demo(CLI::App& app, bool& small) {
  CLI::App& demo = *app.add_subcommand("demo", "Move a KV cache, a message and a block between two processes");
  demo.footer(
      "It tries each lane, whatever WEFT_TRANSPORTS says, with 256 MiB in each process. Each job runs twice, and the\n"
      "second is reported, because the first pays for page faults and mapping.");
  demo.add_flag("--small", small, "Move a sixteenth of the data");
  demo.callback([&small] { run_demo(small); });
}

void add_perf(CLI::App& app, perf::Flags& flags) {
  CLI::App& command = *app.add_subcommand("perf", "Measure latency, bandwidth and message rate");
  command.footer("Tests: " + perf::test_names() + '\n' + perf::manual);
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
  option("-c", flags.cpus, "CPU[,CPU...]",
         "Pin this side's workers; with --local, the server's and the client's in turn");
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

void add_cp(CLI::App& app, cp::Flags& flags, int& status) {
  CLI::App& command = *app.add_subcommand("cp", "Copy files and folders between hosts: whole, or not at all");
  command.footer(
      "On one host:  weft cp --serve /data --listen 0.0.0.0:13338\n"
      "On another:   weft cp checkpoint server1:models/\n"
      "              weft cp server1:models/checkpoint .\n\n"
      "An IPv6 host goes in brackets. Digits right after the host are a port, so write server1:./2024 for that "
      "folder,\n"
      "and ./a:b for a local name with a colon. Both paths may be local. As with cp, a target that is a folder is\n"
      "copied into, and any other names the copy. Unlike with cp, folder/. means the folder itself.");
  CLI::Option* paths =
      command.add_option("paths", flags.paths, "Sources, then the target: PATH, HOST:[PATH] or HOST:PORT[:PATH]");
  command.add_option("-P,--port", flags.port, "The server's port, where a path names none (13338)");
  command.add_flag("-L,--dereference", flags.follow_links, "Copy what the symbolic links in a local source point to");
  command.add_flag("-T,--no-target-directory", flags.exact_target, "The target names the copy, even if it is a folder");
  CLI::Option* keep = command.add_flag("-n,--no-clobber", flags.keep, "Fail rather than replace a file");
  command.add_flag("--replace", flags.replace, "Replace a folder or link too, deleting all that it held")
      ->excludes(keep);
  command.add_flag("-q,--quiet", flags.quiet, "Print only errors");
  command.add_flag("-r,-R,-p,-a,-f")->description("Change nothing: folders, modes and times are always copied");
  CLI::Option* serve = command.add_option("--serve", flags.serve, "Let clients copy to and from this folder");
  serve->type_name("FOLDER")->excludes(paths);
  command.add_option("--listen", flags.listen, "Where to serve (127.0.0.1:13338)")
      ->type_name("HOST:PORT")
      ->needs(serve);
  command.add_flag("--once", flags.once, "Serve one copy, then exit")->needs(serve);
  command.add_option("--patience", flags.patience_s, "Seconds that a client may be stopped in mid-copy (30)")
      ->check(CLI::Range(0.001, 1e6))
      ->needs(serve);
  command.callback([&] { status = cp::run(flags); });
}

void add_block(CLI::App& app, block::ServeFlags& serving, block::LoadFlags& loading) {
  CLI::App& command = *app.add_subcommand("block", "Serve a file as a disk, or put load on such a server");
  command.require_subcommand(1);
  const auto size = [](CLI::App& to, const char* name, std::uint64_t& bytes, const char* help) {
    return to.add_option(name, bytes, help)->transform(CLI::AsSizeValue{false}.description(""))->type_name("SIZE");
  };

  CLI::App& serve = *command.add_subcommand("serve", "Serve until interrupted. An acknowledged write is on disk");
  serve.footer(
      "It never resizes a file. It sets memory aside for what each client may have in flight: up to 256 requests of\n"
      "256 extents, and 64 MiB. Those requests have no order, and a wrong one is refused whole. An unacknowledged\n"
      "write may be on disk in part, but only if all its data had arrived. After a failed sync all writes fail, and\n"
      "reads go on through the page cache. Neither a slow disk nor a stalled client holds up the others.");
  serve.add_option("file", serving.file, "The file or block device")->required();
  size(serve, "--size", serving.size, "If there is no such file, make one of this size, such as 1G");
  serve.add_option("--listen", serving.listen, "Where to serve (127.0.0.1:13339)")->type_name("HOST:PORT");
  serve.add_option("--threads", serving.threads, "Reads and writes of the file at once (4)")->check(CLI::Range(1, 256));
  serve.add_option("--patience", serving.patience_s, "Seconds that a client may stall a request (30)")
      ->check(CLI::Range(0.001, 1e6));
  serve.callback([&serving] { block::serve(serving); });

  CLI::App& load =
      *command.add_subcommand("load", "Overwrite a part of the disk, verify it, and print IOPS and latency");
  load.footer("Give loads that run together a part of the disk each. A latency runs from request to reply.");
  load.add_option("server", loading.server, "The server")->type_name("HOST:PORT")->required();
  load.add_option("--clients", loading.clients, "Connections, each with a thread (4)")->check(CLI::Range(1, 1024));
  load.add_option("--depth", loading.depth, "Requests in flight on each (8)")->check(CLI::Range(1, 256));
  size(load, "--block-size", loading.block_size, "Bytes in a block (4k)")->check(CLI::Range(1, 64 << 20));
  load.add_option("--blocks", loading.blocks, "Scattered blocks in a request (1)")->check(CLI::Range(1, 256));
  load.add_option("--writes", loading.write_percent, "Percent of the requests (30)")->check(CLI::Range(0, 100));
  load.add_option("--seconds", loading.seconds, "How long to measure (5)")->check(CLI::Range(0.001, 1e6));
  size(load, "--offset", loading.offset, "Where the part that is overwritten begins (0)");
  size(load, "--span", loading.span, "Its size (64M)");
  load.callback([&loading] { block::load(loading); });
}

void add_kv(CLI::App& app, kv::Flags& flags) {
  CLI::App& command = *app.add_subcommand("kv", "Hand a KV cache from a prefill to a decode process, layer by layer");
  command.footer(
      "The cache has 32 layers with 8 heads of 128 bf16 values, in shuffled pages of 16 tokens: 128 KiB a token.\n"
      "Prefill has computed it beforehand. It puts each layer with a note, and keeps two in flight. Decode chooses\n"
      "the sizes, and prints the median times from naming its pages to the first and the last layer. It verifies its\n"
      "whole cache after each request. An untimed request goes first, and verifies each layer as its note arrives.");
  CLI::Option* prefill = command.add_option("prefill", flags.prefill,
                                            "Be the decode side of this process. By default both sides run here");
  prefill->type_name("HOST:PORT");
  command.add_option("--listen", flags.listen, "Be the prefill side")->type_name("HOST:PORT")->excludes(prefill);
  command.add_option("--memory", flags.memory, "Where the cache is (host)")->check(CLI::IsMember({"host", "cuda"}));
  command.add_option("--tokens", flags.tokens, "In each request (1024)")
      ->check(CLI::Range(std::size_t{1}, kv::max_tokens));
  command.add_option("--requests", flags.requests, "To take the medians of (5)")->check(CLI::Range(1, 1'000'000));
  command.callback([&flags] { kv::run(flags); });
}

int run(int argc, char** argv) {
  InfoFlags info_flags;
  check::Flags check_flags;
  std::string secret_file;
  perf::Flags perf_flags;
  bool small_demo = false;
  cp::Flags cp_flags;
  block::ServeFlags serve_flags;
  block::LoadFlags load_flags;
  kv::Flags kv_flags;
  int status = 0;

  CLI::App app{"Weft moves bytes between processes, hosts and GPUs.", "weft"};
  app.set_version_flag("--version", "Weft " + std::string{version()});
  app.require_subcommand(0, 1);
  add_info(app, info_flags);
  add_check(app, check_flags);
  add_secret(app, secret_file);
  add_perf(app, perf_flags);
  add_demo(app, small_demo);
  add_cp(app, cp_flags, status);
  add_block(app, serve_flags, load_flags);
  add_kv(app, kv_flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {  // For help, or for the version.
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    throw std::invalid_argument{std::string{error.what()} + " (see --help)"};
  }
  if (app.get_subcommands().empty())
    throw std::invalid_argument{"name a subcommand: info, check, secret, perf, demo, cp, block or kv (see --help)"};
  if (!std::cout.flush()) throw std::runtime_error{"cannot write to standard output"};
  return status;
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
