// Dials the sockets of a tcp lane that are missing, and retries with back-off. Only the connecting side has a dialer.
#pragma once

#include "transports/api/environment.hpp"
#include "transports/net/backoff.hpp"
#include "transports/net/timed_task.hpp"
#include "transports/tcp/join.hpp"

namespace weft::detail::tcp {

class Dialer : Immovable {
 public:
  Dialer(const Environment& environment, const ContextId& token, const std::optional<Digest>& key, RailPlan plan,
         std::function<void(JoinedSocket)> on_joined);

  /// The sockets of the first rail, which the handshake dials: the message socket is not among them.
  static std::vector<Join> first_joins(const RailPlan& plan, const ContextId& token);

  /// Dials every planned socket for which `is_up` is false.
  void start(const std::function<bool(std::uint32_t index)>& is_up);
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
    Fd socket;
    RedialBackoff backoff;
    std::optional<TimedTask> task;
    Timer timer{Callback::to<&Target::dial>(this)};
  };

  void add_targets(std::size_t rail);
  void try_spare(std::size_t rail, std::chrono::nanoseconds pause);

  Environment environment_;
  ContextId token_;
  std::optional<Digest> key_;
  RailPlan plan_;
  std::function<void(JoinedSocket)> on_joined_;
  std::vector<bool> has_answered_;  // For each rail in use.
  std::vector<std::unique_ptr<Target>> targets_;
};

}  // namespace weft::detail::tcp
