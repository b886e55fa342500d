// The memory checker's nodes as workers on one thread, joined by simulated lanes.
#include "checker/stage.hpp"
#include "checker/words.hpp"
#include "simulation/simulate.hpp"
#include "simulation/wiring.hpp"

namespace weft::simulation {
namespace {

using checker::MemoryKind;
using checker::Order;
using checker::Report;

Settings draw_checker_settings(Rng& rng) {
  return {{"transports", "tcp"}, {"max_unexpected", "16"},   {"packing", rng.pick({"auto", "auto", "always", "never"})},
          {"fallback", "allow"}, {"close_timeout", "3600s"}, {"log", "off"}};
}

class CheckerStage final : public checker::Stage {
 public:
  explicit CheckerStage(Simulator& simulator)
      : simulator_(simulator),
        longest_pause_(simulator.rng.pick<Duration>({1us, 10us, 200us})),
        loses_path_one_in_(simulator.rng.pick({0U, 0U, 40U})) {}

  ~CheckerStage() {
    for (Life* life : lives_) {
      if (life != nullptr) life->end();
    }
  }

 private:
  /// A node from its start to its death.
  class Life final : public checker::Surroundings, public LaneHost {
   public:
    Life(CheckerStage& stage, const checker::Part& part)
        : player(*this, part, draw_checker_settings(stage.simulator_.rng), Mode::inline_progress),
          stage_(stage),
          node_(part.node),
          core_(detail::Internals::core(player.worker())),
          turns_(stage.simulator_, stage.longest_pause_, [this](bool tends) { return turn(tends); }) {
      core_->loop().force_housekeeping(false);
    }

    void obey(const Order& order) {
      if (is_stopped_) return orders_.push_back(order);
      stage_.simulator_.begin_step();
      player.obey(order);
      player.poll();
      wake();
      if (order.timeout != Duration{}) turns_.wake_for_timer(order.timeout);
    }

    void await_stop() {
      stage_.simulator_.run_for(1h, [this] { return is_stopped_; });
    }

    void resume() {
      is_stopped_ = false;
      for (const Order& order : std::exchange(orders_, {})) obey(order);
      tend();
    }

    void tend() { turns_.wake_for_timer({}); }

    /// It says no goodbye.
    void end() {
      is_stopped_ = true;
      for_each_lane([](SimulatedLane& lane) {
        lane.kill();
        lane.hurry();
      });
      std::vector<detail::WorkerCore*> others;
      for (const Life& other : stage_.all_lives_) {
        if (&other != this && !other.has_ended_) others.push_back(other.core_.get());
      }
      leaving_out(others, [&] { player.destroy_worker(); });
      has_ended_ = true;
    }

    checker::Player player;

   private:
    void report(const Report& report) override { stage_.reports_.push_back(report); }

    Future<Endpoint> dial() override {
      Life& far = *stage_.lives_[checker::owner];
      const auto [here, there] = join(stage_.simulator_, new_side(), far.new_side());
      far.player.adopt(there);
      return Future<Endpoint>{std::in_place, here};
    }

    void stop_after(Duration delay) override {
      stage_.simulator_.after(delay, [this] { is_stopped_ = true; });
    }

    void wake() override { turns_.wake(); }
    void on_frame(detail::Bytes /*frame*/) override {}
    void on_end() override {}

    Joined new_side() {
      return {std::string{checker::name_of(node_)}, player.context(), player.worker(), *this, ends_.emplace_back()};
    }

    void for_each_lane(auto visit) {
      for (const std::deque<LaneEnd>& ends : ends_) simulation::for_each_lane(ends, visit);
    }

    bool turn(bool tends) {
      if (is_stopped_) return false;
      Simulator& simulator = stage_.simulator_;
      simulator.begin_step();
      simulator.trace(checker::name_of(node_), " has a turn");
      core_->loop().force_housekeeping(tends);
      const bool has_worked = player.worker().progress();
      player.poll();
      if (has_worked && simulator.rng.one_in(stage_.loses_path_one_in_))
        for_each_lane([](SimulatedLane& lane) { lane.lose_any_path(); });
      return has_worked;
    }

    CheckerStage& stage_;
    checker::NodeIndex node_;
    std::shared_ptr<detail::WorkerCore> core_;
    Turns turns_;
    std::deque<std::deque<LaneEnd>> ends_;  // Of each connection that it has had.
    std::vector<Order> orders_;             // Those that came while it stood still.
    bool is_stopped_ = false;
    bool has_ended_ = false;
  };

  void start(const checker::Part& part) override { lives_.at(part.node) = &all_lives_.emplace_back(*this, part); }
  void tell(checker::NodeIndex node, const Order& order) override { lives_.at(node)->obey(order); }
  void await_stop(checker::NodeIndex node) override { lives_.at(node)->await_stop(); }
  void resume(checker::NodeIndex node) override { lives_.at(node)->resume(); }

  void kill(checker::NodeIndex node) override { std::exchange(lives_.at(node), nullptr)->end(); }

  std::vector<Report> run(Duration longest) override {
    simulator_.run_for(longest, [&] { return !reports_.empty(); });
    // Nothing tells the simulation of the timers that a worker sets by itself.
    if (longest >= 10ms && reports_.empty()) {
      for (Life* life : lives_) {
        if (life != nullptr) life->tend();
      }
    }
    return std::exchange(reports_, {});
  }

  [[nodiscard]] bool is_tracing() const override { return simulator_.is_tracing(); }
  void trace(const std::string& line) override { simulator_.trace(line); }

  Simulator& simulator_;
  Duration longest_pause_;
  unsigned loses_path_one_in_;
  std::vector<Report> reports_;
  std::list<Life> all_lives_;  // A dead node's memory stays mapped, and its lanes' ends stay on the network.
  std::array<Life*, checker::most_nodes> lives_{};
};

}  // namespace

void simulate_checker(std::uint64_t seed, std::ostream* trace, Coverage& reach) {
  static const checker::Scale scale{.block_sizes = {8, 50, 120, 300},
                                    .pool_memory = {MemoryKind::heap, MemoryKind::heap, MemoryKind::allocated},
                                    .peer_memory = {MemoryKind::heap, MemoryKind::heap, MemoryKind::allocated},
                                    .paces = {10us, 100us, 1ms},
                                    .orders = 80};
  Simulator simulator{seed, trace};
  CheckerStage stage{simulator};
  checker::Tally tally;
  try {
    checker::check_memory(stage, scale, simulator.rng, tally);
  } catch (const std::exception& exception) {
    simulator.fail(exception.what());
  }
  for (const auto& entry : tally) simulator.reach_index(Milestone::find(entry.first));
  simulator.add_to(reach);
}

}  // namespace weft::simulation
