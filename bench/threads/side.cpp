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

std::string far_address() {
  return "127.0.0.1:" + std::to_string(child::call([] { return far().listener.port(); }));
}

static void connect_as(Side& near, Endpoint Side::* member) {
  const std::string address = far_address();
  child::start([member] {
    far_side().*member = far().peers.emplace_back(far().listener.accept().get());
    let_paths_come_up(far_side().worker);
  });
  near.*member = near.worker.connect(address).get();
  let_paths_come_up(near.worker);
  child::finish();
}

void connect(Side& near) {
  near.remote = near.context.import_key(child::call([] { return far_side().region.key(); }));
  child::call([key = near.region.key()] { far_side().remote = far_side().context.import_key(key); });
  connect_as(near, &Side::peer);
}

void connect_other(Side& near) { connect_as(near, &Side::other); }

}  // namespace weft::bench
