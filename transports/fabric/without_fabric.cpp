// The fabric transport of a build without libfabric's headers.
#include "transports/api/absent_transport.hpp"
#include "transports/fabric/transport.hpp"

std::unique_ptr<weft::detail::Transport> weft::detail::fabric::make_transport() {
  return std::make_unique<AbsentTransport>(transport_traits, "Weft was built without libfabric's headers",
                                           "install libfabric-dev, and build again with WEFT_USE_FABRIC on");
}
