// A worker's account of its connections, and of those that its listeners turned away.
#pragma once

#include <cstdint>

#include "engine/support/containers.hpp"

namespace weft::detail {

struct Admissions {
  /// What WEFT_MAX_CONNECTIONS limits: endpoints that have not ended, and handshakes that are sure of a place.
  std::uint64_t connections = 0;
  std::uint64_t strays_dropped = 0;
  std::uint64_t connections_refused = 0;
};

/// A handshake's hold on one of the places that WEFT_MAX_CONNECTIONS allows.
class Reservation : Immovable {
 public:
  explicit Reservation(Admissions& admissions) noexcept : admissions_(admissions) { ++admissions_.connections; }
  ~Reservation() { --admissions_.connections; }

 private:
  Admissions& admissions_;
};

}  // namespace weft::detail
