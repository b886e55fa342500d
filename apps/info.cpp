// Prints what a context, or an endpoint, says about itself.
#include "info.hpp"

#include <weft/weft.hpp>

#include <iostream>

namespace weft::apps {
namespace {

void print_transports(const Context& context) {
  std::cout << "Weft " << version() << "\n\n";
  for (const TransportInfo& transport : context.transports()) {
    std::cout << transport.name << (transport.usable ? ": usable\n" : ": not usable\n");
    for (const std::string& line : transport.details) std::cout << "  " << line << '\n';
  }
}

/// In the form of a settings file.
void print_settings(const Context& context) {
  for (const SettingInfo& setting : context.settings()) {
    std::cout << "# " << setting.help << "\n# Accepts: " << setting.range << "\n# From: " << setting.source << '\n'
              << setting.name << '=' << setting.value << "\n\n";
  }
}

void print_peer(const Context& context, const std::string& address) {
  const Worker worker{context, Mode::inline_progress};
  const Endpoint peer = worker.connect(address).get();
  const std::string explanation = peer.explain();
  std::cout << explanation << (explanation.ends_with('\n') ? "" : "\n");
}

}  // namespace

void run_info(const InfoFlags& flags) {
  const Context context;
  if (flags.settings) print_settings(context);
  if (!flags.peer.empty()) print_peer(context, flags.peer);
  if (!flags.settings && flags.peer.empty()) print_transports(context);
}

}  // namespace weft::apps
