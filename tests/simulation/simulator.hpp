// What one seed runs on: its random numbers, its clock and the events that wait for it, and the trace of its steps.
#pragma once

#include <weft/detail/future_state.hpp>

#include <bitset>
#include <functional>
#include <map>
#include <ostream>

#include "engine/support/text.hpp"
#include "simulation/milestones.hpp"
#include "support/rng.hpp"

namespace weft::simulation {

using namespace std::chrono_literals;
using Duration = std::chrono::nanoseconds;
using test::Rng;

/// While one exists, `std::chrono::steady_clock` shows its time, which passes only between events.
class Simulator : detail::Immovable {
 public:
  /// `trace` may be null.
  Simulator(std::uint64_t seed, std::ostream* trace);
  ~Simulator();

  [[nodiscard]] Duration now() const noexcept { return now_; }
  /// The same, for the library. A step that does nothing but ask has hung.
  Duration read_clock();

  void after(Duration delay, std::function<void()> event) { events_.emplace(now_ + delay, std::move(event)); }
  /// Ends early once `is_enough` says so.
  void run_for(Duration duration, const std::function<bool()>& is_enough = {});
  void run_out();
  [[nodiscard]] bool is_idle() const noexcept { return events_.empty(); }

  /// A step is one action of the program, or one turn of a worker.
  [[nodiscard]] std::uint64_t step() const noexcept { return step_; }
  void begin_step();

  [[nodiscard]] bool is_tracing() const noexcept { return trace_ != nullptr; }
  template <class... Parts>
  void trace(const Parts&... parts) {
    if (trace_ != nullptr) write(detail::concat(parts...));
  }
  void reach(Milestone milestone) { reach_index(milestone.index); }
  void reach_index(std::size_t index);
  void add_to(Coverage& reach) const;

  /// Ends the process, because what a fault has left behind may never let itself be destroyed.
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) {
    give_up(detail::concat(parts...));
  }
  template <class... Parts>
  void require(bool holds, const Parts&... parts) {
    if (!holds) fail(parts...);
  }

  Rng rng;

 private:
  void run_next();
  void write(const std::string& line);
  [[noreturn]] void give_up(const std::string& reason);

  std::uint64_t seed_;
  std::ostream* trace_;
  Duration now_{};
  std::multimap<Duration, std::function<void()>> events_;
  std::uint64_t step_ = 0;
  unsigned clock_reads_ = 0;
  std::bitset<milestone_names.size()> reached_;
};

}  // namespace weft::simulation
