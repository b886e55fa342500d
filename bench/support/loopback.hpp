// An inline worker that is connected to itself, so that one thread measures both ends.
#pragma once

#include <weft/weft.hpp>

namespace weft::bench {

struct Loopback {
  explicit Loopback(const Settings& settings) : context(settings) {}

  Context context;
  Worker worker{context, WorkerOptions{.mode = Mode::inline_progress, .spin = std::chrono::nanoseconds::max()}};
  Listener listener = worker.listen();
  Endpoint out = worker.connect(listener.address()).get();
  Endpoint in = listener.accept().get();
};

}  // namespace weft::bench
