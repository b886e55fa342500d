// Finds out that the network to a peer has gone silent, whether or not anything is outstanding.
//
// What counts is a sign of the peer's kernel, not of its worker, so a peer that is only stopped is not cut off. TCP's
// keep-alive probes provoke those signs without waking either worker. The lane pings only if a sign is overdue, which
// happens because the kernel counts in whole seconds, and restarts its timer whenever a socket has data to send.
#pragma once

#include <algorithm>

#include "engine/runtime/event_loop.hpp"
#include "engine/settings/config.hpp"

namespace weft::detail::tcp {

/// `WEFT_KEEPALIVE`, with `auto` resolved.
inline std::chrono::nanoseconds keepalive_of(const Config& config) noexcept {
  return config.keepalive.value_or(
      std::max<std::chrono::nanoseconds>(2 * config.path_timeout, std::chrono::seconds{5}));
}

class KeepAlive : Immovable {
 public:
  class Owner {
   public:
    /// How long ago the peer's kernel was last heard on any socket. May stop looking at one below `enough`.
    virtual std::chrono::nanoseconds silence(std::chrono::nanoseconds enough) = 0;
    /// Pings on each socket that has nothing on its way. False if there is none.
    virtual bool ping_idle_sockets() = 0;
    /// Whether the kernel has resent, or probed a shut window, more than once without an answer.
    virtual bool is_unanswered() = 0;
    virtual void on_silent() = 0;

   protected:
    ~Owner() = default;
  };

  KeepAlive(EventLoop& loop, const Config& config, Owner& owner) noexcept
      : loop_(loop), owner_(owner), step_(keepalive_of(config) / steps) {}

  void start() { check_in(steps_to_doubt * step_); }
  void stop() noexcept { timer_.cancel(); }

 private:
  // The kernel's probe goes out after a third of the time, or up to an eighth later. A check may come a step late.
  static constexpr int steps = 20, steps_to_doubt = 8, steps_to_answer = 6, steps_to_give_up = 17;

  void check() {
    const std::chrono::nanoseconds doubtful = steps_to_doubt * step_;
    const std::chrono::nanoseconds silence = owner_.silence(doubtful);
    if (silence < doubtful) {
      pinged_at_.reset();
      return check_in(doubtful - silence);
    }
    // This process may itself have stood still, so silence counts only after a ping has had time for an answer.
    if (!pinged_at_ || silence < Clock::now() - *pinged_at_) {
      has_pinged_ = owner_.ping_idle_sockets();
      pinged_at_ = Clock::now();
      return check_in(steps_to_answer * step_);
    }
    // Where every window is shut, an older kernel lets up to two minutes pass between its probes.
    if (silence >= steps_to_give_up * step_ && (has_pinged_ || owner_.is_unanswered())) return owner_.on_silent();
    check_in({});
  }

  /// Rounds the time up to a whole step, so that all the lanes of a worker share their wake-ups.
  void check_in(std::chrono::nanoseconds delay) {
    const auto steps_by_then = (Clock::now() + delay).time_since_epoch() / step_;
    loop_.set(timer_, Clock::time_point{(steps_by_then + 1) * step_});
  }

  EventLoop& loop_;
  Owner& owner_;
  std::chrono::nanoseconds step_;
  std::optional<Clock::time_point> pinged_at_;
  bool has_pinged_ = false;
  Timer timer_{Callback::to<&KeepAlive::check>(this), Timer::Kind::quiet};
};

}  // namespace weft::detail::tcp
