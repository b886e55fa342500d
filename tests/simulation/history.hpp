// What the program did and saw, as far as all operations have it in common, and the failures that this justifies.
#pragma once

#include <weft/error.hpp>

#include <optional>

#include "simulation/simulator.hpp"

namespace weft::simulation {

using Step = std::uint64_t;
inline constexpr Step never = UINT64_MAX;

using NodeIndex = std::size_t;
inline constexpr NodeIndex node_count = 3;
inline constexpr NodeIndex anyone = node_count;
inline constexpr std::array<const char*, node_count + 1> node_names{"node-a", "node-b", "node-c", "anyone"};

/// One call that gave a future.
struct Call {
  [[nodiscard]] bool has_ended() const noexcept { return ended != never; }
  [[nodiscard]] bool has_succeeded() const noexcept { return has_ended() && !failure; }
  [[nodiscard]] bool has_failed_with(Errc code) const noexcept { return failure.code() == code; }
  [[nodiscard]] bool was_stopped() const noexcept { return stop && has_failed_with(*stop); }

  std::size_t number = 0;  ///< In the order posted.
  NodeIndex node = 0;
  NodeIndex peer = anyone;
  Step posted = 0;
  Step ended = never;
  Duration end_time{};
  Error failure;
  std::optional<Errc> stop;       ///< It was cancelled, or given a deadline,
  Duration stop_time{};           ///< which takes effect at this time.
  std::size_t stopped_after = 0;  ///< The number of the last call before that.
};

/// One worker's end of one connection.
struct Side {
  Step closed = never;   ///< When it called `close`, or dropped its endpoint.
  Step ended = never;    ///< When it let go of the lanes.
  bool is_cut = false;   ///< It has ended the connection on purpose without waiting, or may.
  bool is_lost = false;  ///< It was killed, or its network cut.
  bool has_lost_path = false;
  bool was_told_down = false;
  /// Messages and notes that have come to it, and that the program has not taken.
  std::uint64_t held = 0;
};

class History {
 public:
  explicit History(Simulator& owner) noexcept : simulator(owner) {}

  void begin(Call& call, NodeIndex node, NodeIndex peer) {
    call.number = ++calls_;
    call.node = node;
    call.peer = peer;
    call.posted = simulator.step();
  }

  [[nodiscard]] std::size_t last_call() const noexcept { return calls_; }

  /// Whether the connection may have ended with work in flight.
  [[nodiscard]] bool is_broken(NodeIndex one, NodeIndex other) const {
    return sides[one][other].is_cut || sides[other][one].is_cut || is_lost(one, other);
  }
  [[nodiscard]] bool is_lost(NodeIndex one, NodeIndex other) const {
    return sides[one][other].is_lost || sides[other][one].is_lost;
  }
  /// Whether the sender may have to wait for message credit.
  [[nodiscard]] bool is_starved(NodeIndex sender, NodeIndex receiver) const {
    return sides[receiver][sender].held >= message_credit[receiver];
  }

  /// Whether the call failed for a reason that any operation may: it was stopped, or came too late for its connection.
  [[nodiscard]] bool has_common_cause(const Call& call) const {
    if (call.was_stopped()) return simulator.now() >= call.stop_time;
    if (call.has_failed_with(Errc::closed) && is_destroyed[call.node]) return true;
    if (call.peer == anyone) return false;
    if (is_failed_by_end(call, call.peer)) return true;
    const Step closing = std::min(sides[call.node][call.peer].closed, sides[call.peer][call.node].closed);
    return call.has_failed_with(Errc::closed) && closing <= call.posted;
  }
  /// Whether it failed, naming `peer`, because that connection broke.
  [[nodiscard]] bool is_failed_by_end(const Call& call, NodeIndex peer) const {
    if (sides[call.node][peer].ended == never || call.failure.message().find(node_names[peer]) == std::string::npos)
      return false;
    if (call.has_failed_with(Errc::peer_lost)) return is_lost(call.node, peer);
    return call.has_failed_with(Errc::closed) && is_broken(call.node, peer);
  }
  void require_explained(const Call& call, bool has_own_cause = false) const {
    if (call.failure && !has_own_cause && !has_common_cause(call))
      simulator.fail("#", call.number, " has no reason to fail: ", call.failure.message());
  }

  Simulator& simulator;
  std::array<std::array<Side, node_count>, node_count> sides{};  ///< By worker, then by peer.
  std::array<bool, node_count> is_destroyed{};
  std::array<std::uint64_t, node_count> message_credit{};
  std::array<std::uint64_t, node_count> byte_credit{};

 private:
  std::size_t calls_ = 0;
};

}  // namespace weft::simulation
