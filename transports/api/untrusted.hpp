// For code that reads what a peer has sent, or can write.
#pragma once

#include <atomic>

#include "engine/support/containers.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {

/// What a peer has done that Weft never does, in words that follow "it" in an error message: "sent a frame that is cut
/// short". Null if all is well. A violation ends that connection.
using ProtocolViolation = const char*;

[[gnu::cold]] inline Error error_for(ProtocolViolation violation) {
  return make_error(Errc::protocol_error, "it ", violation);
}

/// `take_front` for bytes that may lie in shared memory. A compiler is free to read them again in place of the copy,
/// after the copy was checked and the peer has changed them. This forbids that, and costs no instruction.
template <class T>
[[nodiscard, gnu::always_inline]] inline bool take_shared(Bytes& bytes, T& value) noexcept {
  if (!take_front(bytes, value)) return false;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return true;
}

}  // namespace weft::detail
