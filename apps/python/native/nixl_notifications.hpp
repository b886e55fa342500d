// Carries NIXL's notifications, which have any size, in Weft's notes.
//
// A note starts with the token of the agent that it goes to, so only those who have been given that agent's metadata
// can notify it. Then comes 0 and the notification, or the tag of a message that holds one too large for a note.
#pragma once

#include "nixl.hpp"

namespace weft::python::nixl {

struct PackedNote {
  /// `endpoint` is a `weft.Endpoint`.
  PackedNote(nb::handle endpoint, std::uint64_t token, const nb::bytes& notification);

  std::string bytes;
  /// The `weft.Future` of a large notification's send, which is to be cancelled if the note does not leave.
  nb::object message;
};

}  // namespace weft::python::nixl
