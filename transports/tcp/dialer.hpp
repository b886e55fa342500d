// Dials the sockets of a tcp lane that are missing, and retries with back-off. Only the connecting side has a dialer.
#pragma once

#include <deque>

#include "transports/api/environment.hpp"
#include "transports/net/backoff.hpp"
#include "transports/net/timed_task.hpp"
#include "transports/tcp/join.hpp"

namespace weft::detail::tcp {

class Dialer : Immovable {
 public:
  Dialer(const Environment& environment, const ContextId& token, const SharedKey& key, RailPlan plan);

  /// For the handshake to await: dials the first rail's paths side by side, once, and gives those that have joined.
  struct FirstRail {
    [[nodiscard]] bool await_ready() const noexcept { return dialer.first_dials_left_ == 0; }
    void await_suspend(std::coroutine_handle<> handshake) const noexcept { dialer.handshake_ = handshake; }
    [[nodiscard]] std::vector<JoinedSocket> await_resume() const { return std::move(dialer.first_paths_); }
    Dialer& dialer;
  };
  FirstRail dial_first_rail();

  /// Dials all sockets that have not joined yet.
  void start(std::function<void(JoinedSocket)> on_joined);
  void redial(std::uint32_t index);
  [[nodiscard]] const RailPlan& plan() const noexcept { return plan_; }

 private:
  /// One socket that the plan calls for, and the attempt to dial it.
  struct Target : Immovable {
    Target(Dialer& owner, const Join& first) : dialer(owner), join(first) {}
    void dial();
    void on_end(const Error& failure);
    Coroutine run();

    Dialer& dialer;
    Join join;
    SecuredSocket socket;
    bool has_joined = false;
    RedialBackoff backoff;
    std::optional<TimedTask> task;
    Timer timer{Callback::to<&Target::dial>(this)};
  };

  void try_spare(std::size_t rail, std::chrono::nanoseconds pause);

  Environment environment_;
  Knock knock_;
  SharedKey key_;
  RailPlan plan_;
  std::function<void(JoinedSocket)> on_joined_;  // Empty until `start`.
  std::vector<bool> has_answered_;               // For each rail in use.
  std::deque<Target> targets_;
  std::vector<JoinedSocket> first_paths_;
  unsigned first_dials_left_ = 0;
  std::coroutine_handle<> handshake_;
};

}  // namespace weft::detail::tcp
