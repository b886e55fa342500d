// A worker's side of a port: it polls and sleeps, keeps receives posted, and holds what the provider cannot take yet.
#pragma once

#include "engine/runtime/event_loop.hpp"
#include "transports/fabric/port.hpp"

namespace weft::detail::fabric {

class Station;
class StationClient;

struct MessageBuffer : Link<MessageBuffer> {
  std::byte* data = nullptr;  ///< `max_message` bytes.
  void* descriptor = nullptr;
};

/// It belongs to its station, which calls `StationClient::on_done` and then recycles it.
struct Request : Work, Link<Request>, Pooled {
  StationClient* client = nullptr;
  MessageBuffer* buffer = nullptr;
  bool has_registration = false;  ///< Its local bytes were registered for it alone.
  int error = 0;
  // For the client.
  void* owner = nullptr;
  std::uint64_t mark = 0;
  std::byte* copy_to = nullptr;
};

class StationClient : public Link<StationClient> {
 public:
  virtual void on_message(const MessageHead& head, Bytes packet) = 0;
  virtual void on_done(const Request& request) = 0;
  /// The port has closed. The client has to leave.
  virtual void on_port_closed() = 0;

 protected:
  ~StationClient() = default;

 private:
  friend Station;
  std::uint64_t token_ = 0;
  List<Request> backlog_;  // Each has its own, so that a peer which takes nothing holds up no other.
};

class Station final : public std::enable_shared_from_this<Station>, Poller {
 public:
  /// Throws.
  Station(EventLoop& its_loop, const Device& device, RdmaMetrics& metrics);
  ~Station();

  [[nodiscard]] Port& port() const noexcept { return *port_; }
  [[nodiscard]] bool has_wake_ups() const noexcept { return completions_.has_value(); }

  /// Has the messages that begin with a new token go to `client`, and returns that.
  std::uint64_t join(StationClient& client);
  /// The client hears of none of its requests any more. Those of a port that is open may go on.
  void leave(StationClient& client) noexcept;

  /// Throws if a buffer is wanted, and none can be registered.
  Request& prepare(StationClient& client, Work::Kind kind, bool wants_buffer, RdmaMetrics& metrics);
  void post(Request& request);
  /// Fails the client's requests that the provider has not taken.
  void cancel_backlog(StationClient& client) noexcept;
  void recycle(Request& request) noexcept;
  /// Hands out all that has completed so far.
  void drain();

 private:
  struct Slab {
    Mapping memory;
    std::array<MessageBuffer, 32> buffers;
  };

  bool poll() override;
  WakeUp arm() override;
  void on_wake_up() { activate(); }
  void on_bell();
  void add_slab(RdmaMetrics& metrics);
  bool try_post(Request& request);
  bool retry_backlogs();
  void finish(Request& request, std::size_t size);

  std::vector<std::unique_ptr<Slab>> slabs_;
  List<MessageBuffer> buffers_;
  const std::shared_ptr<Port> port_;
  std::unordered_map<std::uint64_t, StationClient*> clients_;
  List<StationClient> blocked_;
  List<Request> prepared_;
  List<Request> posted_;
  List<Request> failed_;
  List<Request> receives_;
  List<Request> unposted_receives_;

  bool has_worked_ = true;  // Since the last `arm`.
  Clock::time_point idle_since_;
  Clock::time_point checked_at_;
  Watch bell_;
  std::optional<Watch> completions_;
  Timer timer_{Callback::to<&Station::on_wake_up>(this), Timer::Kind::quiet};
};

}  // namespace weft::detail::fabric
