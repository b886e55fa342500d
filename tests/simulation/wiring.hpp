// Puts real workers into the simulation: joins them by simulated lanes, and decides when each has a turn.
#pragma once

#include <weft/weft.hpp>

#include "actors/worker/worker_core.hpp"
#include "simulation/simulated_lane.hpp"

namespace weft::simulation {

/// One side of a connection that is about to be made.
struct Joined {
  std::string name;
  const Context& context;
  const Worker& worker;
  LaneHost& host;
  std::deque<LaneEnd>& ends;  ///< Empty so far.
};

/// Draws one lane or two, and gives each side's endpoint.
std::pair<Endpoint, Endpoint> join(Simulator& simulator, const Joined& one, const Joined& other);

void for_each_lane(const std::deque<LaneEnd>& ends, auto visit) {
  for (const LaneEnd& end : ends) {
    if (end.lane != nullptr) visit(*end.lane);
  }
}

/// For a call that waits, as a worker's destructor does: a thread that waits would give all its other workers turns.
void leaving_out(const std::vector<detail::WorkerCore*>& others, const std::function<void()>& call);

/// The turns of one worker, which go on for as long as it has work.
class Turns : detail::Immovable {
 public:
  /// `turn` is told whether to look at timers too, and says whether there was work.
  Turns(Simulator& simulator, Duration longest_pause, std::function<bool(bool tends)> turn)
      : simulator_(simulator), longest_pause_(longest_pause), turn_(std::move(turn)) {}

  /// Gives it a turn soon.
  void wake();
  void wake_for_timer(Duration delay);
  void stall(Duration duration) { stalled_until_ = simulator_.now() + duration; }

 private:
  Simulator& simulator_;
  Duration longest_pause_;
  std::function<bool(bool)> turn_;
  Duration stalled_until_{};
  bool has_turn_coming_ = false;
  bool has_timer_due_ = false;
};

}  // namespace weft::simulation
