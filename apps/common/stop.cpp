// The handler only notes the signal.
#include "common/stop.hpp"

#include <atomic>
#include <csignal>
#include <stdexcept>

namespace weft::apps {
namespace {

std::atomic<int> caught_signal{0};

}  // namespace

void catch_stop_signals() {
  struct sigaction noting{};
  noting.sa_handler = [](int signal) { caught_signal = signal; };
  noting.sa_flags = static_cast<int>(SA_RESTART | SA_RESETHAND);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction before{};
    sigaction(signal, nullptr, &before);
    if (before.sa_handler != SIG_IGN) sigaction(signal, &noting, nullptr);  // What nohup ignores stays ignored.
  }
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

bool stop_requested() { return caught_signal != 0; }

void throw_if_stop_requested() {
  if (stop_requested()) throw std::runtime_error{"interrupted"};
}

void pass_on_stop_signal() {
  if (stop_requested()) std::raise(caught_signal);
}

}  // namespace weft::apps
