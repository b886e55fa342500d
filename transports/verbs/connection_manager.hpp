// Connects the queue pairs of a lane's rails, and replaces those that fail. The connecting side dials.
//
//   Open (its queue pair)       ->
//                               <-  Opened (its queue pair)
//   a probe, then Established   ->
//   Closed                     <->  Closed                    first from whichever side finds a fault
//
// A rail is up once all its queue pairs are established. A fault of the link takes the whole rail down, since its other
// queue pairs would each take as long to find out. A fault of one request costs only that request's queue pair, which
// is dialled again at once.
#pragma once

#include "transports/verbs/bulk_qp.hpp"
#include "transports/verbs/packet_qp.hpp"
#include "transports/verbs/verbs_lane.hpp"

namespace weft::detail::verbs {

class ConnectionManager final : WorkerResources::Listener, Immovable {
 public:
  /// A place for one queue pair on a rail. `epoch` counts the queue pairs that have been there.
  struct Slot {
    /// Only the connecting side goes through `probing`. A slot starts over with each queue pair.
    enum class State : std::uint8_t { opening, probing, established };
    std::unique_ptr<QueuePair> qp;
    std::uint32_t epoch = 0;
    State state = State::opening;

    [[nodiscard]] bool is_established() const noexcept { return state == State::established; }
  };
  struct Rail {
    /// never_up -> up <-> down.
    enum class State : std::uint8_t { never_up, up, down };
    const PortDescription* port = nullptr;  ///< Null until it is dialled.
    std::shared_ptr<Card> card;
    std::uint64_t port_events = 0;  ///< The card's count when the port was last checked.
    PathRecord path;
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
  /// Whether no queue pair is being closed, which may take an answer of the peer's.
  [[nodiscard]] bool is_steady() const noexcept { return retired_.empty(); }
  /// On the connecting side: whether every rail has failed at least once.
  [[nodiscard]] bool has_tried_all() const noexcept;
  [[nodiscard]] std::string failures() const;
  [[nodiscard]] std::vector<std::string> remarks() const;
  /// Null unless that queue pair is established and its rail is up. The first of a rail is no `BulkQp`.
  template <class Kind>
  [[nodiscard]] Kind* qp(std::size_t rail, std::size_t index) const noexcept {
    const Slot& slot = rails_[rail].slots[index];
    return rails_[rail].is_up() && slot.is_established() ? static_cast<Kind*>(slot.qp.get()) : nullptr;
  }

  /// On the connecting side, dials the rails.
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

  bool on(const Open& record);
  void on(const Opened& record);
  void on(const Closed& record, Bytes reason);
  void on_wakeup() override;
  [[nodiscard]] bool is_open() const noexcept { return state_ == State::open; }
  [[nodiscard]] Slot* find(const QpId& id) noexcept;

  void set_up(std::size_t rail, std::size_t port, const PortAddress& remote, const RailHints& hints);
  void start_dialling(std::size_t rail);
  QueuePair& make_qp(const QpId& id, std::uint32_t flow_label);
  void dial_qps(std::size_t rail);
  void retire(std::size_t rail, std::size_t index, const Fault& fault);
  void choose_link();
  void fail_rail(std::size_t rail, const std::string& reason);

  void review_soon() noexcept { environment_.loop.defer(review_); }
  void review();
  void review_rail(std::size_t rail);
  void review_retired();

  Environment environment_;
  WorkerResources& resources_;
  std::vector<PortDescription> ports_;
  std::unique_ptr<PortOffer> offer_;  // On the connecting side, as is the plan.
  std::optional<RailPlan> plan_;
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
  Timer drain_timer_{Callback::to<&ConnectionManager::review>(this), Timer::Kind::quiet};
};

}  // namespace weft::detail::verbs
