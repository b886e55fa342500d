// Waits, for a bounded time, until a peer has ended its copy through a window that was withdrawn.
#pragma once

#include "actors/peer/peer_services.hpp"
#include "engine/observe/log.hpp"
#include "engine/support/error_internals.hpp"

namespace weft::detail {

class CopyWait {
 public:
  /// Call it again and again, while it says so.
  [[nodiscard]] bool must_wait(const PeerServices& peer, const Handle& window) {
    if (has_given_up_ || peer.domain.keys.is_quiet(window)) return false;
    if (!limit_) limit_ = time_after(longest_gpu_copy);
    // Only a GPU's copy cannot be called back.
    has_given_up_ = Gpus::get() != nullptr && Clock::now() >= *limit_;
    if (has_given_up_) log(peer.config, LogLevel::warning, peer.name, " ", danger);
    return !has_given_up_;
  }

  /// `failure`, with the danger if the wait was given up.
  [[nodiscard]] Error explain(const Error& failure) const {
    if (!has_given_up_ || !failure) return failure;
    return ErrorInternals::with_unknown_outcome(make_error(code_of(failure), failure.message(), ". The peer ", danger));
  }

 private:
  static constexpr const char* danger =
      "is stopped in the middle of a GPU copy, which may still touch the buffer. Do not reuse that while the peer "
      "lives";

  std::optional<Clock::time_point> limit_;
  bool has_given_up_ = false;
};

}  // namespace weft::detail
