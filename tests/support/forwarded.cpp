// Connecting a pair through a proxy.
#include "support/forwarded.hpp"

#include <algorithm>

namespace weft::test {

std::vector<PathMetrics> bulk_paths(const Metrics& metrics) {
  std::vector<PathMetrics> paths = metrics.paths;
  std::erase_if(paths, [](const PathMetrics& path) { return path.name == "socket 0"; });
  return paths;
}

std::size_t paths_up(const Metrics& metrics) { return std::ranges::count_if(bulk_paths(metrics), &PathMetrics::up); }

void ForwardedPair::connect_through_proxy(const Settings& both) {
  proxy.reset();
  listener = {};
  // Data that crosses a relay is encrypted unless the network is trusted. One mode tries each.
  Settings settings{{"network", mode() == Mode::threaded ? "untrusted" : "trusted"}};
  for (const auto& [name, value] : both.entries()) settings.set(name, value);
  a = std::make_unique<Side>(on_lane(settings), mode());
  b = std::make_unique<Side>(on_lane(settings), mode());
  listener = b->worker.listen();
  proxy = std::make_unique<Proxy>(listener.port());
  a->peer = must(a->worker.connect(proxy->address()));
  b->peer = must(listener.accept());
}

bool ForwardedPair::heals(std::size_t paths) const {
  return eventually([&] {
    return proxy->open_connections().size() == 1 + paths && paths_up(a->peer.metrics()) == paths &&
           paths_up(b->peer.metrics()) == paths;
  });
}

}  // namespace weft::test
