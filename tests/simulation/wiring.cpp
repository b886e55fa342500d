// A made-up connection has no socket and no handshake.
#include "simulation/wiring.hpp"

#include "support/made_up_connection.hpp"

namespace weft::simulation {

std::pair<Endpoint, Endpoint> join(Simulator& simulator, const Joined& one, const Joined& other) {
  std::vector<LaneStyle> styles{LaneStyle::draw(simulator.rng, "first")};
  if (simulator.rng.one_in(2)) styles.push_back(LaneStyle::draw(simulator.rng, "second"));
  one.ends.resize(styles.size());
  other.ends.resize(styles.size());
  const auto attach = [&](const Joined& here, const Joined& there) {
    detail::WorkerCore& core = test::core_of(here.worker);
    detail::Connection connection = test::made_up_connection(there.name, there.context);
    for (std::size_t lane = 0; lane < styles.size(); ++lane) {
      LaneEnd& end = here.ends[lane];
      end.host = &here.host;
      end.keys = &core.domain.keys;
      end.far = &there.ends[lane];
      end.carries_frames = lane == 0;
      connection.lanes.push_back(std::make_unique<SimulatedLane>(simulator, core.loop(), styles[lane], end));
    }
    return test::attach(here.worker, std::move(connection));
  };
  return {attach(one, other), attach(other, one)};
}

void leaving_out(const std::vector<detail::WorkerCore*>& others, const std::function<void()>& call) {
  for (detail::WorkerCore* other : others) other->executor->disown();
  call();
  for (detail::WorkerCore* other : others) other->executor->adopt();
}

void Turns::wake() {
  if (std::exchange(has_turn_coming_, true)) return;
  const Duration stall = std::max(stalled_until_ - simulator_.now(), Duration{});
  simulator_.after(stall + simulator_.rng.up_to(longest_pause_), [this] {
    has_turn_coming_ = false;
    if (simulator_.now() < stalled_until_) return wake();
    if (turn_(has_timer_due_ || simulator_.rng.one_in(8))) return wake();
    has_timer_due_ = false;
  });
}

void Turns::wake_for_timer(Duration delay) {
  simulator_.after(delay, [this] {
    has_timer_due_ = true;
    wake();
  });
}

}  // namespace weft::simulation
