// A worker's account of its connections, and of those that its listeners turned away.
#pragma once

#include <cstdint>

namespace weft::detail {

struct Admissions {
  /// What WEFT_MAX_CONNECTIONS limits: endpoints that have not ended, and handshakes that are sure of a place.
  std::uint64_t connections = 0;
  std::uint64_t strays_dropped = 0;
  std::uint64_t connections_refused = 0;
};

}  // namespace weft::detail
