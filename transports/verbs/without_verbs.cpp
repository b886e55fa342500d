// The verbs transport of a build without libibverbs.
#include "transports/api/absent_transport.hpp"
#include "transports/verbs/transport.hpp"

std::unique_ptr<weft::detail::Transport> weft::detail::verbs::make_transport() {
  return std::make_unique<AbsentTransport>(transport_traits, "Weft was built without libibverbs",
                                           "install libibverbs-dev, and build again with WEFT_USE_VERBS on");
}
