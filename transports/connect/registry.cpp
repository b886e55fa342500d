// The transports of this room. The device room adds cuda_ipc.
#include "transports/connect/registry.hpp"

#include <algorithm>
#include "engine/support/assert.hpp"
#include "engine/support/fork.hpp"
#include "transports/fabric/transport.hpp"
#include "transports/shm/transport.hpp"
#include "transports/tcp/transport.hpp"
#include "transports/verbs/transport.hpp"

namespace weft::detail {
namespace {

constinit ProcessMutex registry_mutex;
/// A handshake tries them in this order, except that tcp is always the last resort.
constinit std::array<TransportFactory, max_transports> registry{
    shm::make_transport,
    tcp::make_transport,
    fabric::make_transport,  // An EFA card shows to verbs too, which cannot use it.
    verbs::make_transport,
};

}  // namespace

void register_transport(TransportFactory factory) {
  const std::scoped_lock lock{registry_mutex};
  auto* const place =
      std::ranges::find_if(registry, [&](TransportFactory entry) { return entry == factory || entry == nullptr; });
  WEFT_ASSERT(place != registry.end());
  *place = factory;
}

std::vector<TransportFactory> registered_transports() {
  const std::scoped_lock lock{registry_mutex};
  return {registry.begin(), std::ranges::find(registry, nullptr)};
}

}  // namespace weft::detail
