// A pair on tcp whose every socket runs through a proxy, and what tests ask about paths.
#pragma once

#include "support/pair.hpp"
#include "support/proxy.hpp"

#include <memory>
#include <vector>

namespace weft::test {

/// The paths meant for bulk data: all but tcp's message socket.
std::vector<PathMetrics> bulk_paths(const Metrics& metrics);
/// How many of them are up.
std::size_t paths_up(const Metrics& metrics);

/// The proxy's connection 0 is the message socket, and 1 onwards are the paths. A test connects for itself.
class ForwardedPair : public Pair {
 protected:
  static constexpr std::size_t message_socket = 0;
  static constexpr std::size_t default_paths = 2;

  void SetUp() override {}
  void connect_through_proxy(const Settings& both = {});
  /// Waits until every socket that was lost has been replaced, and both sides know it.
  [[nodiscard]] bool heals(std::size_t paths = default_paths) const;

  std::unique_ptr<Proxy> proxy;
};

}  // namespace weft::test
