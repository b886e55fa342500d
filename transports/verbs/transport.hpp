// The verbs transport, as the registry sees it.
#pragma once

#include "transports/api/transport.hpp"

namespace weft::detail::verbs {

std::unique_ptr<Transport> make_transport();

}  // namespace weft::detail::verbs
