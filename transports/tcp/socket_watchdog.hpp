// Finds the sockets of a tcp lane that have died without saying so.
//
// A silent socket proves nothing by itself: the peer may be stopped, or busy with something else. So it is given up
// only if the peer keeps answering on another socket, or if the kernel's own resending goes unanswered.
#pragma once

#include "transports/tcp/path_socket.hpp"

namespace weft::detail::tcp {

class SocketWatchdog {
 public:
  /// How often the lane samples its sockets within one `WEFT_PATH_TIMEOUT`.
  static constexpr unsigned samples_per_timeout = 5;

  /// Records the socket's progress, and says whether the peer has answered on it since the last sample.
  bool sample(const PathSocket& socket, bool is_owed_an_answer) {
    const SocketHealth health = socket.health();
    const std::uint64_t delivered = socket.bytes_sent() + health.overhead_bytes - health.unacknowledged_bytes;
    // While this end is behind, the peer's answers wait unread, so the silence is not the socket's.
    const bool was_heard =
        std::exchange(received_, socket.bytes_received()) != socket.bytes_received() || socket.is_behind();
    const bool is_draining = std::exchange(had_backlog_, health.unacknowledged_bytes != 0) && delivered != delivered_;
    delivered_ = delivered;
    unanswered_ = health.unanswered;
    if (was_heard) is_pinged_ = false;
    if (was_heard || is_draining || !(is_owed_an_answer || is_pinged_)) {
      silent_samples_ = samples_heard_elsewhere_ = 0;
    } else {
      ++silent_samples_;
    }
    return std::exchange(answers_, socket.answers()) != socket.answers();
  }

  /// Call this after every socket has been sampled. `was_any_heard` says whether the peer has answered on any of them.
  void fail_if_dead(PathSocket& socket, bool was_any_heard, const Config& config) {
    const auto patience = std::max(2 * config.path_timeout, config.keepalive.value_or(std::chrono::nanoseconds{}));
    if (is_silent() && was_any_heard) ++samples_heard_elsewhere_;
    if (silent_samples_ >= samples_per_timeout && samples_heard_elsewhere_ >= samples_per_timeout - 2) {
      socket.fail_for_silence(
          {Errc::peer_lost, "it stayed silent while the peer answered on another (WEFT_PATH_TIMEOUT)"});
    } else if (unanswered_ > patience && silent_samples_ >= 2 * samples_per_timeout) {
      socket.fail_for_silence({Errc::peer_lost, "the network delivered nothing for twice WEFT_PATH_TIMEOUT"});
    }
  }

  void ping(PathSocket& socket) {
    if (!socket.has_unsent() && !had_backlog_) socket.add({.type = Record::Type::ping});
    is_pinged_ = true;
  }

  [[nodiscard]] bool is_silent() const noexcept { return silent_samples_ != 0; }
  /// Whether it is silent with bytes that the other host's kernel has not acknowledged.
  [[nodiscard]] bool is_undelivered() const noexcept { return is_silent() && had_backlog_; }
  [[nodiscard]] bool is_pinged() const noexcept { return is_pinged_; }
  [[nodiscard]] unsigned silent_samples() const noexcept { return silent_samples_; }

 private:
  std::uint64_t received_ = 0;
  std::uint64_t answers_ = 0;
  std::uint64_t delivered_ = 0;
  std::chrono::milliseconds unanswered_{0};
  unsigned silent_samples_ = 0;
  unsigned samples_heard_elsewhere_ = 0;
  bool had_backlog_ = false;
  bool is_pinged_ = false;
};

}  // namespace weft::detail::tcp
