// A worker's side of a port: it polls and sleeps, keeps receives posted, and holds what the provider cannot take yet.
#pragma once

#include "engine/runtime/event_loop.hpp"
#include "transports/fabric/neighbours.hpp"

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
  bool is_given_up = false;       ///< The port is to close unless it completes first.
  int error = 0;
  Request* joined = nullptr;  ///< The next one that completes with it.
  // For the client.
  void* owner = nullptr;
  std::uint64_t label = 0;
  std::byte* copy_to = nullptr;
};

class StationClient : public Link<StationClient> {
 public:
  virtual void on_message(const MessageHead& head, Bytes packet) = 0;
  virtual void on_mark(const Mark& mark) = 0;
  /// The error is `FI_ESHUTDOWN` if the provider still had the request when the port closed.
  virtual void on_done(const Request& request) = 0;
  /// The port has closed. The client has to `detach`.
  virtual void on_port_closed() = 0;
  /// A slow registration may have ended, or the station may be finished.
  virtual void on_news() = 0;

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
  Station(EventLoop& its_loop, const Device& device, TaskThreads& threads, std::shared_ptr<void> kept,
          RdmaMetrics& metrics);
  ~Station();

  [[nodiscard]] Port& port() const noexcept { return *port_; }
  [[nodiscard]] bool has_wake_ups() const noexcept { return completions_.has_value(); }
  /// Whether the port is quiet, and each request has been handed back.
  [[nodiscard]] bool is_finished() const noexcept { return is_finished_; }
  /// How many marks a client that joins now may let its peer have unheard.
  [[nodiscard]] std::uint16_t mark_credit() const noexcept;

  /// As `Port::add_peer`.
  fi_addr_t add_peer(const RawAddress& peer);
  /// Has the messages that begin with a new token go to `client`, and returns that.
  std::uint64_t join(StationClient& client);
  /// Undoes that, and fails the client's requests that the provider has not taken. It still hears of all of them.
  void detach(StationClient& client) noexcept;
  /// The client hears nothing any more. Its requests may go on.
  void leave(StationClient& client) noexcept;
  /// Closes the port so as to end the client's requests. Those of others would be stuck for as long as that takes, so
  /// it first lets them complete.
  void give_up_on(const StationClient& client);

  /// Throws if a buffer is wanted, and none can be registered.
  Request& prepare(StationClient& client, Work::Kind kind, bool wants_buffer, RdmaMetrics& metrics);
  /// Queues it behind the client's others, until `flush`.
  void queue(Request& request);
  void flush(StationClient& client);
  /// The same at the end of the turn, so that more can join them.
  void flush_soon() noexcept { loop().defer(flush_); }
  /// As `Port::inject`, behind the client's requests.
  bool inject(StationClient& client, Bytes message, fi_addr_t peer);
  void recycle(Request& request) noexcept;
  /// Hands out all that has completed so far.
  void drain();

 private:
  struct Slab {
    Mapping memory;
    std::array<MessageBuffer, 32> buffers;
  };
  /// What the provider may use until the port is quiet, and so the port keeps.
  struct Stock {
    ~Stock() { requests.clear_and_dispose(std::default_delete<Request>{}); }
    std::shared_ptr<void> kept;
    std::vector<std::unique_ptr<Slab>> slabs;
    List<Request> requests;
  };

  bool poll() override;
  WakeUp arm() override;
  void on_wake_up() { activate(); }
  void on_bell();
  void tell_news();
  bool wind_up();
  void close_if_drained();
  void on_drain_overdue();
  void add_receives(std::size_t count, RdmaMetrics& metrics);
  void add_slab(RdmaMetrics& metrics);
  bool try_post(List<Request>& waiting);
  bool retry_backlogs();
  void finish(Request& request, std::size_t size);
  void on_received(Request& request, std::size_t size);

  const std::shared_ptr<Stock> stock_ = std::make_shared<Stock>();
  const std::shared_ptr<Port> port_;
  const std::shared_ptr<Neighbours> neighbours_ = port_->is_shm() ? Neighbours::of(port_) : nullptr;
  List<MessageBuffer> buffers_;
  MessageBuffer* pieces_ = nullptr;                            // The message whose packet is coming in pieces,
  std::size_t pieces_size_ = 0;                                // and how much of that packet has.
  std::unordered_map<std::uint32_t, StationClient*> clients_;  // By the low bits of their tokens, as marks name them.
  std::unordered_set<StationClient*> members_;                 // Those too that are detached and have not left.
  List<StationClient> blocked_;
  List<Request> prepared_;
  List<Request> posted_;
  List<Request> failed_;
  List<Request> receives_;
  List<Request> unposted_receives_;

  bool is_finished_ = false;
  bool has_worked_ = true;  // Since the last `arm`.
  Clock::time_point idle_since_;
  Clock::time_point checked_at_;
  Watch bell_;
  std::optional<Watch> completions_;
  Timer timer_{Callback::to<&Station::on_wake_up>(this), Timer::Kind::quiet};
  Timer draining_{Callback::to<&Station::on_drain_overdue>(this)};  // No write or read starts while it is set.
  Deferred flush_{Callback::to<&Station::retry_backlogs>(this)};
};

/// What a worker keeps for its fabric lanes. The stations of its cards last as long, and so do their registrations.
class Stations : Immovable {
 public:
  /// Waits for slow registrations, and for a moment for ports that are closing.
  ~Stations();

  /// The worker's station on that card, or in software a new one. Throws.
  std::shared_ptr<Station> open(EventLoop& loop, const Device& device, RdmaMetrics& metrics);
  [[nodiscard]] Site site_of_gpu(std::uint8_t device);

 private:
  const unsigned forks_ = forks_so_far;
  const std::shared_ptr<int> ports_ = std::make_shared<int>();  // Each port of a card has a share of it.
  std::optional<TaskThreads> threads_{std::in_place};
  std::map<std::string, std::shared_ptr<Station>> on_cards_;
  std::map<std::uint8_t, Site> gpu_sites_;
};

}  // namespace weft::detail::fabric
