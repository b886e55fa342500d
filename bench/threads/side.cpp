// The child keeps its side from one call to the next.
#include "threads/side.hpp"

#include "support/child.hpp"

namespace weft::bench {
namespace {

struct Far {
  std::optional<Side> side;
  Listener listener;
  std::vector<Endpoint> peers;
};

Far& far() {
  static Far only;
  return only;
}

/// Further paths are dialled after a connection is up.
void let_paths_come_up(const Worker& worker) {
  constexpr std::chrono::milliseconds time{100};
  if (worker.receive(Match::any()).timeout(time).result().error() == Errc::timed_out) return;
  throw std::runtime_error{"a new connection did not stay idle"};
}

}  // namespace

Side::Side(const Setup& setup, const WorkerOptions& options)
    : context({{"transports", setup.is_tcp ? "tcp" : "shm"}}), worker(context, options) {
  region = setup.is_heap ? context.register_memory(heap.emplace(setup.size, 0).bytes()) : context.allocate(setup.size);
  if (!setup.is_heap) write_pattern(region.bytes(), 0);
}

void start_far_side(const Setup& setup, const WorkerOptions& options) {
  // The call travels as bytes, so it takes the options without their name.
  child::call([setup, mode = options.mode, cpu = options.cpu, spin = options.spin] {
    far().listener = far().side.emplace(setup, WorkerOptions{.mode = mode, .cpu = cpu, .spin = spin}).worker.listen();
  });
}

Side& far_side() { return far().side.value(); }

void connect(Side& near) {
  const std::uint16_t port = child::call([] { return far().listener.port(); });
  near.remote = near.context.import_key(child::call([] { return far_side().region.key(); }));
  child::start([] {
    far().peers.push_back(far().listener.accept().get());
    let_paths_come_up(far_side().worker);
  });
  near.peer = near.worker.connect("127.0.0.1:" + std::to_string(port)).get();
  let_paths_come_up(near.worker);
  child::finish();
}

}  // namespace weft::bench
