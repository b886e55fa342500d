// Connects the queue pairs of a lane's rails when work first wants them, and replaces those that fail. The connecting
// side dials, for itself or because the listening side has asked.
//
//                               <-  RailWanted, PathWanted
//   RailAdded                   ->                            once for each rail
//   Open (its queue pair)       ->
//                               <-  Opened (its queue pair)
//   a probe, then Established   ->
//   Closed                     <->  Closed                    first from whichever side finds a fault
//
// A rail is up once its queue pair for packets is established, and those of all paths that have been wanted before. Two
// rails are kept up even without work, so that the packets have somewhere to go when one dies together with the tcp
// connection. A fault of the link takes the whole rail down, since its other queue pairs would each take as long to
// find out. A fault of one request costs only that request's queue pair, which is dialled again at once.
#pragma once

#include "transports/verbs/bulk_qp.hpp"
#include "transports/verbs/packet_qp.hpp"
#include "transports/verbs/rail_chooser.hpp"
#include "transports/verbs/verbs_lane.hpp"

namespace weft::detail::verbs {

class ConnectionManager final : WorkerResources::Listener, Immovable {
 public:
  /// A place for one queue pair on a rail. `epoch` counts the queue pairs that have been there.
  struct Slot {
    /// A slot starts over with each queue pair.
    enum class State : std::uint8_t {
      opening,    ///< The connecting side waits for `Opened`.
      resolving,  ///< The other end is known, and its address is being looked up.
      probing,    ///< It is connected, and the connecting side's first request has yet to complete.
      established,
    };
    std::unique_ptr<QueuePair> qp;
    std::uint32_t epoch = 0;
    State state = State::opening;
    bool is_wanted = false;
    QpAddress theirs{};
    /// Why a card could not make a path's queue pair, as at the locked-memory limit. The rail does without for a while.
    Error refusal{};
    Clock::time_point refused_until{};

    [[nodiscard]] bool is_refused() const noexcept { return refusal && Clock::now() < refused_until; }
    [[nodiscard]] bool is_established() const noexcept { return state == State::established; }
  };
  struct Rail {
    /// never_up -> up <-> down.
    enum class State : std::uint8_t { never_up, up, down };
    std::size_t pair = 0;  ///< Its number in the `RailMap`.
    const PortDescription* port = nullptr;
    std::shared_ptr<Card> card;
    PathRecord path;
    std::uint8_t mtu_limit = largest_mtu;  ///< On the connecting side: what its proofs have found since it last failed.
    RailHints hints;
    std::vector<Slot> slots;  ///< The first is for packets.
    State state = State::never_up;
    std::string failure;              ///< Why it last went down, or failed to come up.
    Clock::time_point refuses_until;  ///< On the listening side, after it has failed to open a queue pair.

    [[nodiscard]] bool is_up() const noexcept { return state == State::up; }
    [[nodiscard]] bool was_up() const noexcept { return state != State::never_up; }
    [[nodiscard]] bool has_qps() const noexcept {
      return std::ranges::any_of(slots, [](const Slot& slot) { return slot.qp != nullptr; });
    }
  };

  ConnectionManager(const Environment& environment, LaneSetup& setup, ControlChannel& control, QpClient& client);
  ~ConnectionManager();

  [[nodiscard]] std::span<const Rail> rails() const noexcept { return rails_; }
  [[nodiscard]] bool has_rail() const noexcept { return std::ranges::any_of(rails_, &Rail::is_up); }
  /// Whether no queue pair is being closed and no work waits for a rail, either of which may take the peer's answer.
  [[nodiscard]] bool is_steady() const noexcept { return retired_.empty() && !chooser_.is_waiting(); }
  /// Whether every pair of ports has failed at least once.
  [[nodiscard]] bool has_tried_all() const noexcept;
  [[nodiscard]] std::string failures() const;
  [[nodiscard]] std::vector<std::string> remarks() const;
  /// Null unless that queue pair is established and its rail is up. The first of a rail is no `BulkQp`.
  template <class Kind>
  [[nodiscard]] Kind* qp(std::size_t rail, std::size_t index) const noexcept {
    const Slot& slot = rails_[rail].slots[index];
    return rails_[rail].is_up() && slot.is_established() ? static_cast<Kind*>(slot.qp.get()) : nullptr;
  }

  /// Whether there is more than one pair of ports.
  [[nodiscard]] bool has_choice() const noexcept { return chooser_.map().rails().size() > 1; }
  [[nodiscard]] int widest_choice() const noexcept { return chooser_.widest(); }
  /// Where the worker was when it connected.
  [[nodiscard]] Site home() const noexcept { return home_; }
  /// Of the rails that suit memory at these two sites, those that are up. It has the others dialled, which may move the
  /// elements of `rails`.
  RailSet rails_between(Site here, Site there, std::size_t most = most_rails) {
    return chooser_.choose(here, there, most, [this](std::size_t pair) { want_rail(pair); });
  }
  /// Some rails that are up, if any is.
  [[nodiscard]] RailSet any_rails() const noexcept;
  void want_path(std::size_t rail, std::size_t index);

  /// On the connecting side, dials the first rails.
  void start();
  void probe_rails();
  /// Handles a control message. Returns false if it is malformed.
  bool on(ControlType type, Bytes body);
  /// Stops the bulk queue pairs, and dials no more. Those for packets keep working until the manager is destroyed.
  void close();

 private:
  class RailDialer;
  enum class State : std::uint8_t { open, closing, closed };
  /// A stopped queue pair that still has to drain, or to hand its work back.
  struct Retired {
    std::unique_ptr<QueuePair> qp;
    bool is_closed_at_peer;
  };

  struct Port {
    PortDescription description;
    std::shared_ptr<Card> card;
    std::uint64_t events = 0;  ///< The card's count when the port was last checked.
  };

  bool on(const RailAdded& record, Bytes rest);
  bool on(const RailFailed& record, Bytes reason);
  bool on(const RailWanted& record, Bytes rest);
  bool on(const PathWanted& record, Bytes rest);
  bool on(const PathRefused& record, Bytes reason);
  bool on(const PortChanged& record, Bytes rest);
  bool on(const Open& record, Bytes rest);
  bool on(const Opened& record, Bytes rest);
  bool on(const Established& record, Bytes rest);
  bool on(const Closed& record, Bytes reason);
  void on_resolved(std::size_t rail, const Error& failure);
  void on_late(std::size_t rail);
  void on_wakeup() override;
  [[nodiscard]] bool is_open() const noexcept { return state_ == State::open; }
  [[nodiscard]] Slot* find(const QpId& id) noexcept;

  [[nodiscard]] const PortPair& ports_of(const Rail& rail) const noexcept { return chooser_.map().rails()[rail.pair]; }

  void want_rail(std::size_t pair);
  void add_rail(std::size_t pair, const RailHints& hints);
  [[nodiscard]] PathRecord find_path(const Rail& rail) const;
  void prepare(Rail& rail);
  QueuePair* make_qp(const QpId& id, std::uint32_t flow_label);
  void do_without(std::size_t rail, std::size_t index, const std::string& reason);
  void dial_qps(std::size_t rail);
  void retire(std::size_t rail, std::size_t index, const Fault& fault);
  void choose_link();
  void fail_rail(std::size_t rail, const std::string& reason);
  void note_failure(Rail& rail);

  void refresh_port(std::size_t index);
  void check_their_ports();
  void check_path(std::size_t rail);

  void review_soon() noexcept { environment_.loop.defer(review_); }
  void review();
  void review_rail(std::size_t rail);
  void check_if_up(std::size_t rail);
  void review_retired();

  Environment environment_;
  WorkerResources& resources_;
  const bool is_dialler_;
  std::vector<Port> ports_;
  std::vector<PortAddress> their_ports_;
  std::uint32_t their_changed_ports_ = 0;  // A bit for each whose rails have yet to be checked.
  std::vector<RailHints> hints_;           // For each port, on the connecting side.
  const Site home_;
  const Site their_home_;
  RailChooser chooser_;
  ControlChannel& control_;
  QpClient& client_;

  std::vector<Rail> rails_;
  PacketQp* link_ = nullptr;  // The one that carries the packets, if a rail is up.
  std::vector<std::unique_ptr<RailDialer>> dialers_;
  std::vector<Retired> retired_;
  std::vector<std::string> losses_;
  bool has_changed_ = false;  // `on_qps_changed` is due.
  State state_ = State::open;
  Deferred review_{Callback::to<&ConnectionManager::review>(this)};
  Timer port_timer_{Callback::to<&ConnectionManager::check_their_ports>(this), Timer::Kind::quiet};
  Timer drain_timer_{Callback::to<&ConnectionManager::review>(this), Timer::Kind::quiet};
};

}  // namespace weft::detail::verbs
