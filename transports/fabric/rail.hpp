// One port here and one at the peer: how they meet, the packets between them, and starting afresh.
//
// libfabric can neither cancel a write nor reset the way to one peer. So whatever goes wrong, a rail begins a new
// *epoch*: both sides greet each other over the control channel, a port in software is replaced, and all keys are
// borrowed again. Packets take another way meanwhile, and chunks wait. The rail counts as down only when the peer's
// worker is seen to run and the fabric still carries nothing, since a stopped peer is silent too.
#pragma once

#include "transports/api/environment.hpp"
#include "transports/fabric/mover.hpp"
#include "transports/net/backoff.hpp"

namespace weft::detail::fabric {

/// The stations of a worker's cards, by name. They last as long as the worker, and so do their registrations.
using SharedStations = std::map<std::string, std::shared_ptr<Station>>;

/// What a rail needs of its lane.
class RailOwner {
 public:
  /// A rail has come up, gone down, or stopped or begun to carry packets.
  virtual void on_rail_changed() = 0;
  /// Tells the sink of that now, if it is due.
  virtual void report_change() = 0;
  /// Ends the connection.
  virtual void fail(const Error& cause) = 0;

  const Environment environment;
  ControlChannel& control;
  failover::PacketPool& packets;
  LaneSink* sink = nullptr;
  RdmaMetrics metrics;
  bool is_holding_back = false;

 protected:
  RailOwner(const Environment& its_environment, ControlChannel& its_control, failover::PacketPool& pool) noexcept
      : environment(its_environment), control(its_control), packets(pool) {}
  ~RailOwner() = default;
};

class Rail final : public failover::PacketLink, public StationClient, Immovable {
 public:
  Rail(RailOwner& its_owner, unsigned index, Device its_device);
  ~Rail();

  /// Begins a new epoch. With `closes_port`, the provider has let go of all buffers on return, even a card.
  void restart(bool closes_port = false);
  /// Whether chunks may be posted on it, though they may have to wait.
  [[nodiscard]] bool is_serving() const noexcept { return is_serving_; }
  [[nodiscard]] bool is_ready() const noexcept { return state_ == State::ready; }
  /// Whether the peer has yet to agree to this epoch, so that earlier writes may still land.
  [[nodiscard]] bool awaits_peer() const noexcept { return !theirs_; }
  /// Why it last went down, or empty.
  [[nodiscard]] const std::string& failure() const noexcept { return failure_; }
  [[nodiscard]] Station* station() const noexcept { return station_.get(); }

  ProtocolViolation on_control(ControlType type, std::uint64_t epoch, Bytes body);
  /// Queues a control message of this epoch, which leaves at the end of the turn.
  void tell(ControlType type, Bytes body = {}, std::string_view reason = {});
  /// Only while it is ready.
  void post(Request& request);
  void answer_if_due();
  void probe() override;

  RailOwner& owner;
  const Device device;
  Mover mover{*this};

 private:
  enum class State : std::uint8_t {
    greeting,
    probing,  ///< Both have greeted, and the fabric has not yet carried a message each way.
    ready,
    resting,  ///< This epoch has failed.
  };
  /// The numbers that have come so far, in any order, within a window.
  struct Arrivals {
    std::uint32_t first_missing = 0;
    std::uint64_t later = 0;
    void add(std::uint32_t number) noexcept;
  };
  /// What each epoch counts from zero.
  struct Flow {
    std::uint32_t sent = 0;
    std::uint32_t acknowledged = 0;
    std::uint32_t released = 0;
    Arrivals left;  ///< The packets that need this side's worker no more.
    Arrivals taken;
    std::uint32_t told = 0;  ///< The last `MessageHead::taken`.
    unsigned requests = 0;
    bool has_heard = false;
    bool owes_answer = false;
    bool is_answering = false;
    bool is_doubted = false;
    unsigned silent_ticks = 0;
    unsigned roll_calls = 0;
    bool awaits_present = false;
  };

  std::size_t transmit(List<failover::Packet>& unsent, List<failover::Packet>& in_flight) override;
  [[nodiscard]] std::size_t unfinished() const noexcept override { return flow_.sent - flow_.left.first_missing; }
  void on_message(const MessageHead& head, Bytes packet) override;
  void on_done(const Request& request) override;
  void on_port_closed() override { restart(); }

  [[nodiscard]] EventLoop& loop() const noexcept { return owner.environment.loop; }
  void greet();
  void open_station();
  void go_down(std::string reason);
  bool send(const failover::Packet* packet, bool wants_answer);
  void answer();
  void keep_watch();
  void on_tick();

  const unsigned index_;
  State state_ = State::greeting;
  std::uint64_t epoch_ = 0;
  bool is_serving_ = false;
  bool has_greeted_ = false;
  std::optional<Greeting> theirs_;
  std::string their_failure_;
  std::string failure_;
  std::shared_ptr<Station> station_;
  std::optional<fi_addr_t> peer_;
  Flow flow_;
  RedialBackoff backoff_;
  Clock::time_point nudged_at_;
  Deferred greet_{Callback::to<&Rail::greet>(this)};
  Deferred answer_{Callback::to<&Rail::answer>(this)};
  Timer tick_{Callback::to<&Rail::on_tick>(this), Timer::Kind::quiet};
};

}  // namespace weft::detail::fabric
