// The two sides talk over tcp, and each step is a process on each. The client sends a `Step`; the server starts it,
// and answers with its port or with why not. The client then says whether its side has passed, and hears the same.
#include "check/check.hpp"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <optional>
#include <set>
#include <sstream>
#include <stdexcept>

#include "check/steps.hpp"
#include "common/conversation.hpp"

namespace weft::apps::check {
namespace {

constexpr Tag greeting_tag{0x6368'6563'6b01};

/// The host of "server1", "server1:13340" and "[::1]:13340", with its brackets.
std::string host_in(const std::string& address) {
  const std::string host = address.ends_with(']') ? address : address.substr(0, address.rfind(':'));
  return host.empty() ? "127.0.0.1" : host;
}

std::string with_port(const std::string& address) { return host_in(address) == address ? address + ":13340" : address; }

/// The lanes under test must not be able to end the conversation about them.
Context tcp_context() { return Context{Settings{{"transports", "tcp"}, {"net_devices", "all"}}}; }

Host this_host() {
  Process info{{own_program(), "info"}};
  if (const std::string failure = info.finish(); !failure.empty()) throw std::runtime_error{failure};
  return Host{info.output()};
}

/// The other tools serve whoever connects first, so a connection cannot be the test.
bool is_listened_on(std::uint16_t port) {
  for (const char* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    std::ifstream rows{table};
    for (std::string row; std::getline(rows, row);) {
      const Words words = Words{} + row;
      if (words.size() > 3 && words[3] == "0A" &&
          std::stoul(words[1].substr(words[1].find(':') + 1), nullptr, 16) == port)
        return true;
    }
  }
  return false;
}

/// Returns the port on which it listens, or why it does not.
std::string start_server(const Step& step, const Host& host, const std::string& address,
                         std::optional<Process>& server) {
  if (step.tool == Tool::weft) {
    server.emplace(command_for(step, host) + ("-p 0 --bind " + address));
    if (!server->await([&] { return server->output().ends_with('\n'); }))
      return "at the server: " + server->complaint();
    const std::string line = between(server->output(), "listening on ", "\n");
    return line.substr(line.rfind(':') + 1);
  }
  if (!is_installed(program_of(step))) return "the server has no " + program_of(step) + " in its PATH";
  // These tools cannot pick a port, and another program may take the one picked for them.
  for (int tries = 0; tries < 3; ++tries) {
    const std::uint16_t port = Worker{tcp_context(), Mode::inline_progress}.listen(address + ":0").port();
    server.emplace(command_for(step, host) + ("-p " + std::to_string(port)));
    if (server->await([&] { return is_listened_on(port); })) return std::to_string(port);
    if (!server->has_ended()) return std::string{hang_text} + "It never listened at the server";
  }
  return "at the server: " + server->finish();
}

void serve(const std::string& address) {
  const Host host = this_host();
  const Worker worker{tcp_context(), {.on_peer_loss = OnPeerLoss::keep_waiting}};
  const Listener listener = worker.listen(with_port(address));
  std::cout << "listening on " << host_in(address) << ':' << listener.port() << '\n' << std::flush;
  const Endpoint client = worker.receive(greeting_tag).get().source;
  listener.close();
  tell(client, host.info);
  for (std::string request; !(request = hear(worker, client)).empty();) {
    Step step;
    if (request.size() == sizeof step) std::memcpy(static_cast<void*>(&step), request.data(), sizeof step);
    const bool is_known =
        step.race < races.size() ? step.tool <= Tool::ucx : step.race == Step::no_race && step.tool == Tool::weft;
    if (request.size() != sizeof step || !is_known)
      throw std::runtime_error{"the client is not this version of weft check"};
    std::optional<Process> server;
    tell(client, start_server(step, host, host_in(address), server));
    const bool must_end = !hear(worker, client).empty();
    std::string failure;
    if (server) failure = must_end ? server->finish() : server->complaint();
    server.reset();
    tell(client, failure);
  }
  std::ignore = client.closed().result();
}

class Client {
 public:
  explicit Client(const Flags& flags) : flags_(flags), report_(flags.report), here_(this_host()), there_(greet()) {}

  void run() {
    say("== This host\n" + here_.info + "\n== The server, " + flags_.server + '\n' + there_.info +
        "\n== The connection");
    const Outcome explained = run_step(
        {}, [&](const std::string& port) { return Words{own_program(), "info", host_in(flags_.server) + ':' + port}; },
        false);
    if (explained.failure.empty()) {
      say(explained.output);
      run_steps();
    } else {
      fail("connecting", explained.failure);
      skip("all else", "it needs a connection");
    }

    say('\n' + std::to_string(passed_) + " passed, " + std::to_string(failed_) + " failed, " +
        std::to_string(skipped_) + " skipped");
    tell(server_);
    std::ignore = server_.close().result();
    check_report();
    if (failed_ > 0) throw std::runtime_error{"the check has failed: see " + flags_.report};
    std::cout << "The report is in " << flags_.report << '\n';
  }

 private:
  struct Outcome {
    std::string output;
    std::string failure;
  };

  void check_report() const {
    if (!report_) throw std::runtime_error{"cannot write the report to " + flags_.report};
  }

  std::string greet() {
    check_report();
    const std::string address = with_port(flags_.server);
    server_ = worker_.connect(address).get();
    // Any Weft listener takes the connection, but only a waiting server takes this.
    if (!server_.send_sync(greeting_tag, std::string_view{}).timeout(std::chrono::seconds{15}).result())
      throw std::runtime_error{address + " is not a waiting weft check server"};
    return hear(worker_, server_);
  }

  void say(const std::string& line) {
    std::cout << line << '\n' << std::flush;
    report_ << line << '\n' << std::flush;
  }
  void fail(const std::string& what, const std::string& why) {
    ++failed_;
    say("FAILED   " + what + ": " + why);
  }
  void skip(const std::string& what, const std::string& why) {
    ++skipped_;
    say("skipped  " + what + ": " + why);
  }

  [[nodiscard]] std::string why_no(const std::string& transport) const {
    if (const std::string why = here_.why_no(transport); !why.empty()) return "on this host, " + why;
    const std::string why = there_.why_no(transport);
    return why.empty() ? "" : "on the server, " + why;
  }
  [[nodiscard]] bool has_cards() const { return why_no("verbs").empty(); }

  Outcome run_step(const Step& step, const std::function<Words(const std::string& port)>& command, bool ends_server) {
    tell(server_, {reinterpret_cast<const char*>(&step), sizeof step});
    const std::string answer = hear(worker_, server_);
    Outcome outcome{{}, answer};
    const bool has_started = !answer.empty() && answer.find_first_not_of("0123456789") == std::string::npos;
    if (has_started) {
      Process client{command(answer)};
      outcome.failure = client.finish();
      outcome.output = client.output();
    }
    tell(server_, ends_server && outcome.failure.empty() ? "passed" : "");
    const std::string theirs = hear(worker_, server_);
    if (has_started && !theirs.empty() && (ends_server || !outcome.failure.empty()))
      outcome.failure += (outcome.failure.empty() ? "at the server: " : "; at the server: ") + theirs;
    return outcome;
  }

  Outcome run_tool(const Step& step, const std::string& flags) {
    std::string host = host_in(flags_.server);
    if (host.starts_with('[')) host = host.substr(1, host.size() - 2);
    const auto command = [&](const std::string& port) { return command_for(step, here_) + flags + "-p" + port + host; };
    return run_step(step, command, step.tool == Tool::weft);
  }

  void run_steps() {
    say("== Operations, with every payload verified");
    if (const std::string why = why_no("verbs"); !why.empty()) skip("verbs", why);
    run_trials(Memory::host);
    run_trials(Memory::gpu);

    say(std::string{"\n== Speed, "} + (flags_.quick ? "of runs too short to quote" : "the median of three runs") +
        (has_cards() ? ", with all tools on " + here_.card + " here and " + there_.card + " there" : ""));
    for (std::size_t race = 0; race < races.size(); ++race) run_race(static_cast<std::uint8_t>(race));
  }

  void run_trials(Memory memory) {
    const bool is_gpu = memory == Memory::gpu;
    // Between two hosts, GPU memory needs no cuda_ipc. If that is only left out, the first trial tells.
    if (const std::string why = why_no("cuda_ipc"); is_gpu && why.find("left out") == std::string::npos)
      why_no_gpu_ = why;
    for (const Trial& trial : trials) {
      if (trial.memory != memory && trial.memory != Memory::either) continue;
      if (!why_no_gpu_.empty()) break;
      const std::string name = std::string{is_gpu ? "GPU: " : "host: "} + trial.name;
      // Of a flag that is given twice, the last counts.
      const Outcome outcome = run_tool({}, std::string{"--verify --json "} + (is_gpu ? "-m cuda " : "") +
                                               (flags_.quick ? "-n 4 -O 1 -E sleep " : "-n 1000 ") + trial.flags);
      const std::string route = between(outcome.output, R"("route":")", "\"");
      const bool has_no_gpu = outcome.failure.find("cannot use GPU") != std::string::npos;
      if (has_no_gpu && std::string_view{trial.flags}.ends_with("-a cuda")) {
        skip(name, outcome.failure);
      } else if (has_no_gpu) {
        why_no_gpu_ = outcome.failure;
      } else if (!outcome.failure.empty()) {
        fail(name, outcome.failure);
      } else if ((has_cards() || why_no("fabric").empty()) && route.starts_with("tcp")) {
        fail(name, "both hosts have RDMA, but it went by " + route + ". The connection's lines above say why");
      } else {
        ++passed_;
        say(("ok       " + name).append(" (").append(route).append(")"));
      }
    }
    if (!why_no_gpu_.empty()) skip("GPU memory", why_no_gpu_);
  }

  /// In microseconds or in MiB a second. Weft and UCX end with a row of CSV, and perftest with one number.
  static double figure_in(std::string output, const Step& step) {
    output.erase(output.find_last_not_of(" \n") + 1);
    std::ranges::replace(output, ',', ' ');
    const Words row = Words{} + output.substr(output.rfind('\n') + 1);
    const std::size_t overall = races.at(step.race).is_latency() ? 3 : 5,
                      column = step.tool == Tool::perftest ? 0 : overall;
    return column < row.size() ? std::strtod(row[column].c_str(), nullptr) : 0;
  }

  /// Gives 0, and says why, if there is no figure. Only Weft's failure fails the check.
  double measure(const Step& step, const std::string& name) {
    std::vector<double> figures;
    while (figures.size() < (flags_.quick ? 1U : 3U)) {
      Outcome outcome = run_tool(step, "");
      figures.push_back(figure_in(outcome.output, step));
      if (outcome.failure.empty() && figures.back() > 0) continue;
      if (outcome.failure.empty()) outcome.failure = "it printed no figure";
      if (outcome.failure.starts_with(hang_text)) hanging_.insert(step.tool);
      step.tool == Tool::weft ? fail(name, outcome.failure) : skip(name, outcome.failure);
      return 0;
    }
    std::ranges::sort(figures);
    return figures[figures.size() / 2];
  }

  void run_race(std::uint8_t number) {
    const Race& race = races.at(number);
    if (race.is_on_gpu && !why_no_gpu_.empty()) return;
    double own = 0;
    for (const Tool tool : {Tool::weft, Tool::perftest, Tool::ucx}) {
      const Step step{tool, number, flags_.quick, has_cards()};
      const std::string name = std::string{race.name} + " by " + (tool == Tool::weft ? "Weft" : program_of(step));
      if (tool != Tool::weft && !is_installed(program_of(step))) {
        skip(name, "it is not in this host's PATH");
      } else if (hanging_.contains(tool)) {
        skip(name, "its last step hung");
      } else if (tool == Tool::perftest && !has_cards()) {
        skip(name, "it needs verbs on both hosts");
      } else if (const double figure = measure(step, name); figure > 0) {
        std::ostringstream line;
        line << std::fixed << std::setprecision(2) << "         " << name << ": " << figure
             << (race.is_latency() ? " us" : " MiB/s");
        if (own > 0) line << ". Weft is " << (race.is_latency() ? figure / own : own / figure) << " times as fast";
        if (tool == Tool::weft) own = figure;
        say(line.str());
      }
    }
  }

  const Flags& flags_;
  std::ofstream report_;
  Worker worker_{tcp_context()};
  Endpoint server_;
  Host here_;
  Host there_;
  std::string why_no_gpu_;
  std::set<Tool> hanging_;
  unsigned passed_ = 0, failed_ = 0, skipped_ = 0;
};

}  // namespace

void run(const Flags& flags) {
  if (flags.server.empty() == flags.listen.empty())
    throw std::invalid_argument{"run `weft check --listen 0.0.0.0` on one host, and `weft check THAT_HOST` on another"};
  flags.server.empty() ? serve(flags.listen) : Client{flags}.run();
}

}  // namespace weft::apps::check
