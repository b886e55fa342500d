// Prints what a context, or an endpoint, says about itself.
#include "info.hpp"

#include <weft/weft.hpp>

#include <algorithm>
#include <iostream>
#include <tuple>

namespace weft::apps {
namespace {

void print_transports(const Context& context) {
  std::cout << "Weft " << version() << "\n\n";
  for (const TransportInfo& transport : context.transports()) {
    std::cout << transport.name << (transport.usable ? ": usable\n" : ": not usable\n");
    for (const std::string& line : transport.details) std::cout << "  " << line << '\n';
  }
}

std::string line_for(const SettingInfo& setting) {
  // A file may hold neither an empty secret nor the name of a settings file.
  if ((setting.name == "WEFT_SECRET" && setting.value.empty()) || setting.name == "WEFT_CONFIG_FILE")
    return '#' + setting.name + '=' + setting.value;
  const bool needs_quotes = setting.value.find_first_of("$`~#;") != std::string::npos;
  return setting.name + '=' + (needs_quotes ? '\'' + setting.value + '\'' : setting.value);
}

/// In the form of a settings file.
void print_settings(const Context& context) {
  for (const SettingInfo& setting : context.settings()) {
    std::cout << "# " << setting.help << "\n# Accepts: " << setting.range << "\n# From: " << setting.source << '\n'
              << line_for(setting) << "\n\n";
  }
}

void print_peer(const Context& context, const std::string& address) {
  const Worker worker{context, Mode::inline_progress};
  const Endpoint peer = worker.connect(address).get();
  // Further paths come up after the connection does, and change the choice for large sizes.
  constexpr std::chrono::seconds patience{1};
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!std::ranges::all_of(peer.metrics().paths, &PathMetrics::up) && std::chrono::steady_clock::now() < deadline)
    worker.progress(std::chrono::milliseconds{10});
  const std::string explanation = peer.explain();
  std::cout << explanation << (explanation.ends_with('\n') ? "" : "\n");
  std::ignore = peer.close().timeout(patience).result();  // So that the listener's side sees no failure.
}

/// Settings that name what this machine lacks are refused, and the list of what it has is the way to mend them.
[[noreturn]] void list_and_refuse(const Error& refusal) {
  const Result<Context> plain = attempt([] {
    return Context{Settings{{"transports", "all"}, {"net_devices", "all"}, {"shm_directory", ""}, {"trace", ""}}};
  });
  if (plain) print_transports(*plain);
  refusal.raise();
}

}  // namespace

void run_info(const InfoFlags& flags) {
  const bool lists_transports = !flags.settings && flags.peer.empty();
  const Result<Context> context = attempt([] { return Context{}; });
  if (!context && lists_transports) list_and_refuse(context.failure());
  if (flags.settings) print_settings(*context);
  if (!flags.peer.empty()) print_peer(*context, flags.peer);
  if (lists_transports) print_transports(*context);
}

}  // namespace weft::apps
