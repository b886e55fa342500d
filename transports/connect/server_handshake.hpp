// One accepted socket, until it is an endpoint, has joined one, or is dropped: the listening side of a handshake.
#pragma once

#include "transports/connect/handshake.hpp"
#include "transports/net/timed_task.hpp"
#include "transports/tcp/tcp_lane.hpp"

namespace weft::detail {

/// What the handshakes of one listener share.
struct ListenerState {
  Environment environment;
  const Authenticator& authenticator;
  ConnectionCounts& connection_counts;
  Address bound;
  std::function<void(Connection)> on_connection;
  std::shared_ptr<tcp::JoinRegistry> join_registry = std::make_shared<tcp::JoinRegistry>();
  /// How many clients have yet to prove who they are.
  std::size_t unidentified = 0;
  Clock::time_point next_warning{};

  /// Removes the sockets that dead clients have left in WEFT_SHM_DIRECTORY.
  void sweep() const;
  Timer sweep_timer{Callback::to<&ListenerState::sweep>(this)};
};

/// A handshake deletes itself when it is done.
class ServerHandshake : public Link<ServerHandshake>, Immovable {
 public:
  ServerHandshake(ListenerState& listener, Fd socket);
  ~ServerHandshake();

  /// Drops the client if it is unidentified, and its next message has been due since before `time`.
  void drop_if_silent_since(Clock::time_point time);
  /// Whether it may be about to open the descriptors of a lane within this host. A silent client soon stops counting.
  [[nodiscard]] bool needs_descriptors(Clock::time_point now) const noexcept {
    return has_local_steps_ && (!unidentified_ || now - accepted_at_ < std::chrono::milliseconds{200});
  }

 private:
  /// Counts the client in `ListenerState::unidentified` for as long as this object lives.
  struct Unidentified : Immovable {
    Unidentified(std::size_t& all, Clock::time_point when) noexcept : count(all), asked_at(when) { ++count; }
    ~Unidentified() { --count; }
    std::size_t& count;
    Clock::time_point asked_at;
  };

  Coroutine run();
  void check_room() const;
  Welcome welcome(bool is_direct);
  [[nodiscard]] tcp::JoinTarget& join_target_for(const tcp::Knock& knock) const;
  void join(const tcp::Knock& knock, const tcp::Join& request);
  void on_end(const Error& failure);

  enum class Purpose : std::uint8_t { unknown, handshake, join };

  ListenerState& listener_;
  std::string name_;
  HandshakeSocket channel_;
  std::optional<Unidentified> unidentified_;
  Purpose purpose_ = Purpose::unknown;
  Clock::time_point accepted_at_ = Clock::now();
  bool has_local_steps_ = true;
  tcp::LaneSetup tcp_;
  bool is_join_target_ = false;  // Whether the entry in the listener's join registry is this handshake's to remove.
  TimedTask task_;
};

}  // namespace weft::detail
