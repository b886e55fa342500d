// One port here and one at the peer: how they meet, the packets between them, and starting afresh.
//
// libfabric can neither cancel a write nor reset the way to one peer. So whatever goes wrong, a rail begins a new
// *epoch*: both sides greet each other over the control channel, a port in software is replaced, and all keys are
// borrowed again. Packets take another way meanwhile, and chunks wait. The rail counts as down only when the peer's
// worker is seen to run and the fabric still carries nothing, since a stopped peer is silent too.
#pragma once

#include "transports/api/environment.hpp"
#include "transports/fabric/key_sites.hpp"
#include "transports/fabric/marks.hpp"
#include "transports/fabric/mover.hpp"
#include "transports/net/backoff.hpp"

namespace weft::detail::fabric {

/// What a rail needs of its lane.
class RailOwner {
 public:
  /// A rail has come up, gone down, or stopped or begun to carry packets.
  virtual void on_rail_changed() = 0;
  /// Tells the sink of that now, if it is due.
  virtual void report_change() = 0;
  /// Ends the connection.
  virtual void fail(const Error& cause) = 0;

  [[nodiscard]] Stations& stations() const noexcept { return *static_cast<Stations*>(environment.transport_state); }

  const Environment environment;
  const CardPlan plan;
  KeySites sites{stations(), plan};
  ControlChannel& control;
  failover::PacketPool& packets;  ///< Each has room for a `MessageHead` before its data.
  LaneSink* sink = nullptr;
  RdmaMetrics metrics;
  bool is_holding_back = false;

 protected:
  RailOwner(const Environment& its_environment, ControlChannel& its_control, failover::PacketPool& pool,
            const CardPlan& its_plan = {})
      : environment(its_environment), plan(its_plan), control(its_control), packets(pool) {}
  ~RailOwner() = default;
};

class Rail final : public failover::PacketLink, public StationClient, Immovable {
 public:
  Rail(RailOwner& its_owner, RailEnds its_ends, Device its_device);
  ~Rail();

  /// Begins a new epoch.
  void restart();
  /// Whether chunks may be posted on it, though they may have to wait.
  [[nodiscard]] bool is_serving() const noexcept { return is_serving_; }
  [[nodiscard]] bool is_ready() const noexcept { return state_ == State::ready; }
  /// Whether the peer has agreed to a new epoch, and the fabric has not carried it as quickly as one that works would.
  [[nodiscard]] bool is_late() const noexcept { return is_late_; }
  /// Whether the peer has yet to agree to this epoch, so that earlier writes may still land.
  [[nodiscard]] bool awaits_peer() const noexcept { return !theirs_; }
  /// Why it last went down, or empty.
  [[nodiscard]] const std::string& failure() const noexcept { return failure_; }
  [[nodiscard]] Station* station() const noexcept { return station_.get(); }

  ProtocolViolation on_control(ControlType type, std::uint64_t epoch, Bytes body);
  /// Queues a control message of this epoch, which leaves at the end of the turn.
  void tell(ControlType type, Bytes body = {}, std::string_view reason = {});
  /// Only while it is ready. It waits for `Station::flush`.
  void queue(Request& request);
  /// The mark for a write of the chunk in that slot.
  Mark next_mark(std::uint8_t slot) noexcept;
  [[nodiscard]] MarksOut& marks() noexcept { return flow_.marks_out; }
  void answer_if_due();
  void probe() override;

  RailOwner& owner;
  const RailEnds ends;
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
    MarksOut marks_out;
    MarksIn marks_in;
    std::uint16_t marks_told = 0;
    unsigned requests = 0;
    bool wants_room = false;  ///< `transmit` has left packets behind.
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
  [[nodiscard]] bool has_just_sent() const noexcept override {
    return unfinished() != 0 || injected_in_turn_ == loop().turns();
  }
  void on_message(const MessageHead& head, Bytes packet) override;
  void on_mark(const Mark& mark) override;
  void on_done(const Request& request) override;
  void on_port_closed() override { restart(); }
  void on_news() override;

  [[nodiscard]] EventLoop& loop() const noexcept { return owner.environment.loop; }
  void greet();
  void open_station();
  void go_down(std::string reason);
  bool send(const failover::Packet* packet, bool wants_answer);
  bool try_inject(const MessageHead& head, std::span<std::byte> piece);
  void answer();
  bool on_marked(Bytes body);
  void on_landed(const std::optional<MarkedChunk>& chunk);
  void on_late();
  void keep_watch();
  void on_tick();

  State state_ = State::greeting;
  std::uint64_t epoch_ = 0;
  bool is_serving_ = false;
  bool is_late_ = false;
  bool has_greeted_ = false;
  std::optional<Greeting> theirs_;
  std::string their_failure_;
  std::string failure_;
  std::shared_ptr<Station> station_;
  std::vector<std::shared_ptr<Station>> closing_;  // Those of earlier epochs, until they are finished.
  std::optional<fi_addr_t> peer_;
  Flow flow_;
  RedialBackoff backoff_;
  Clock::time_point nudged_at_;
  std::uint64_t injected_in_turn_ = UINT64_MAX;
  std::chrono::milliseconds probe_pause_{};
  Timer late_{Callback::to<&Rail::on_late>(this)};
  Deferred greet_{Callback::to<&Rail::greet>(this)};
  Deferred answer_{Callback::to<&Rail::answer>(this)};
  Timer tick_{Callback::to<&Rail::on_tick>(this), Timer::Kind::quiet};
};

}  // namespace weft::detail::fabric
