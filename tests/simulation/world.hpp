// Three real workers on one thread, each joined to the others by simulated lanes. The world decides when each has a
// turn, brings faults on them, and tells the models what it sees.
#pragma once

#include <weft/weft.hpp>

#include "actors/rma/early_signals.hpp"
#include "simulation/memory_model.hpp"
#include "simulation/message_model.hpp"
#include "simulation/wiring.hpp"

namespace weft::simulation {

class World;

/// One worker's way to one peer. It shows the models the messages that come in.
class Port final : public LaneHost {
 public:
  Port(World& world, NodeIndex node, NodeIndex peer) noexcept : world_(world), node_(node), peer_(peer) {}

  Endpoint endpoint;
  RemoteRegion memory;  ///< The peer's arena.
  std::deque<LaneEnd> ends;
  const detail::EarlySignals* early_signals = nullptr;

 private:
  void wake() override;
  void on_frame(detail::Bytes frame) override;
  void on_handled(std::optional<std::uint32_t> tally) override;
  void on_end() override;

  World& world_;
  NodeIndex node_;
  NodeIndex peer_;
  std::map<std::uint64_t, SentMessage*> announced_;
  std::map<std::uint32_t, std::uint64_t> early_notes_;  // By tally.
  std::uint32_t last_tally_ = 0;
  std::uint64_t raised_early_ = 0;
};

struct Node : detail::Immovable {
  Node(World& world, NodeIndex place);

  const NodeIndex index;
  const std::uint64_t eager_below;  ///< 0 if the costs decide.
  Context context;
  std::unique_ptr<std::byte[]> heap;
  Region region;
  Arena arena;
  std::optional<Worker> worker;
  std::shared_ptr<detail::WorkerCore> core;
  std::deque<Port> ports;  ///< By peer. Its own is unused.
  Turns turns;
};

/// A future that has not been seen to complete.
class Pending : detail::Immovable {
 public:
  explicit Pending(Call& made) noexcept : call(made) {}
  virtual ~Pending() = default;
  [[nodiscard]] virtual bool is_ready() const = 0;
  virtual void stop(Errc reason, Duration delay) = 0;
  virtual void conclude(World& world) = 0;

  Call& call;
  /// Whether a stop cuts the connection.
  bool is_close = false;
  const ArenaRange* landing = nullptr;  ///< The buffer of a receive.
};

class World : detail::Immovable {
 public:
  explicit World(Simulator& owner);

  /// Calls `on_done` after the step in which the future completes, with its value or null, and `call` filled in.
  template <class T>
  Pending& watch(Call& call, Future<T> future, std::type_identity_t<std::function<void(detail::Stored<T>*)>> on_done);
  /// Cancels it, or gives it a deadline.
  void stop(Pending& future, std::optional<Duration> deadline);
  /// Ends a step: looks for counters that have moved and futures that have completed.
  void observe();
  /// Gives a worker a turn soon.
  void wake(NodeIndex index) { nodes[index].turns.wake(); }

  void stall(NodeIndex index, Duration duration);
  void lose_path(NodeIndex index, NodeIndex peer);
  void cut_network(NodeIndex index, NodeIndex peer);
  /// A worker that `is_killed` says no goodbye.
  void destroy(NodeIndex index, bool is_killed);

  /// Lets time pass until nothing moves any more, and checks that whatever still waits has something to wait for.
  void come_to_rest();
  /// `is_drained`: the program has asked for everything that was sent.
  void check_at_rest(bool is_drained);
  /// Once every endpoint has been closed or dropped, and the program holds nothing of Weft's.
  void check_nothing_is_kept();
  /// Destroys the workers, and makes the last checks.
  void end();

  Simulator& simulator;
  History history{simulator};
  MessageModel messages{history};
  MemoryModel memory{history};
  std::deque<Node> nodes;
  std::vector<std::unique_ptr<Pending>> pending;  ///< In the order posted.
  /// Called after each turn in which a worker had work.
  std::function<void(Node&)> after_work;

 private:
  friend Node;
  template <class T>
  class Watched;

  void connect(NodeIndex one, NodeIndex other);
  bool turn(Node& node, bool tends);
  void on_completed(Call& call, const Error& failure);

  Duration longest_pause_;
  /// Holding on to them shows a second completion, or a reference that is never given back. Letting go at once shows
  /// AddressSanitizer a use after the completion. The seed decides.
  bool keeps_states_;
  std::vector<std::pair<const Call*, detail::Ref<detail::StateBase>>> states_;
};

template <class T>
class World::Watched final : public Pending {
 public:
  Watched(Call& made, Future<T> future, std::function<void(detail::Stored<T>*)> on_done)
      : Pending(made), future_(std::move(future)), on_done_(std::move(on_done)) {}

 private:
  [[nodiscard]] bool is_ready() const override { return future_.ready(); }
  void stop(Errc reason, Duration delay) override {
    reason == Errc::cancelled ? future_.cancel() : static_cast<void>(future_.timeout(delay));
  }
  void conclude(World& world) override {
    Result<T> result = future_.result();
    world.on_completed(call, result.failure());
    on_done_(result ? &*result : nullptr);
  }

  Future<T> future_;
  std::function<void(detail::Stored<T>*)> on_done_;
};

template <class T>
Pending& World::watch(Call& call, Future<T> future,
                      std::type_identity_t<std::function<void(detail::Stored<T>*)>> on_done) {
  if (keeps_states_ && future.detail_state() != nullptr) states_.emplace_back(&call, future.detail_state());
  return *pending.emplace_back(std::make_unique<Watched<T>>(call, std::move(future), std::move(on_done)));
}

}  // namespace weft::simulation
