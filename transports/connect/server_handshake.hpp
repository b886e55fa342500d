// One accepted socket, until it is an endpoint, has joined one, or is dropped: the listening side of a handshake.
#pragma once

#include "transports/connect/connection_counts.hpp"
#include "transports/connect/handshake.hpp"
#include "transports/net/timed_task.hpp"
#include "transports/tcp/tcp_lane.hpp"

namespace weft::detail {

/// What the guests of one listener share.
struct ListenerState {
  Environment environment;
  ConnectionCounts& connection_counts;
  Address bound;
  std::function<void(Connection)> on_connection;
  std::shared_ptr<tcp::JoinRegistry> join_registry = std::make_shared<tcp::JoinRegistry>();
  /// The guests that have yet to say who they are, and with a secret to prove it.
  std::size_t strangers = 0;
  Clock::time_point next_warning{};
};

/// It deletes itself when it is done.
class ServerHandshake : public Link<ServerHandshake>, Immovable {
 public:
  ServerHandshake(ListenerState& listener, Fd socket);
  ~ServerHandshake();

  /// Drops it if it is a stranger that has owed its next message since before `time`.
  void drop_if_silent_since(Clock::time_point time);

 private:
  /// Counts among the strangers for as long as it lives.
  struct Stranger : Immovable {
    Stranger(std::size_t& all, Clock::time_point when) noexcept : count(all), asked_at(when) { ++count; }
    ~Stranger() { --count; }
    std::size_t& count;
    Clock::time_point asked_at;
  };

  Coroutine run();
  /// The keys of which it has to prove one, going by its first message.
  std::vector<Digest> keys_to_prove();
  SessionKey check_proof(Authenticator& authenticator);
  [[nodiscard]] Terms terms_for(const Hello& hello) const;
  void check_room() const;
  Welcome welcome(const Negotiation& negotiation, const std::optional<SessionKey>& session);
  Result<std::shared_ptr<shm::RingLink>> admit();
  [[nodiscard]] tcp::JoinTarget& seat_for(const tcp::Join& request) const;
  void join(const tcp::Join& request);
  void on_end(const Error& failure);

  enum class Purpose : std::uint8_t { unknown, handshake, join };

  ListenerState& listener_;
  std::string name_;
  HandshakeSocket conversation_;
  std::optional<Stranger> stranger_;
  Purpose purpose_ = Purpose::unknown;
  std::optional<local::UnixListener> door_;
  tcp::LaneSetup tcp_;
  bool holds_seat_ = false;
  TimedTask task_;
};

}  // namespace weft::detail
