// Where the checker's program runs: in the simulation, or on real processes.
#pragma once

#include "checker/model.hpp"
#include "checker/player.hpp"
#include "support/rng.hpp"

#include <ostream>
#include <vector>

namespace weft::checker {

/// What suits a stage. A seed draws from each list.
struct Scale {
  std::vector<std::size_t> block_sizes;
  std::vector<MemoryKind> pool_memory;
  std::vector<MemoryKind> peer_memory;
  std::vector<Duration> paces;  ///< About as long as a move takes.
  std::size_t orders = 0;       ///< At most 190, which leaves enough numbers for the end.
};

class Stage {
 public:
  /// Gives the node a new `Player`. The owner comes first.
  virtual void start(const Part& part) = 0;
  /// A node that stands still obeys once it goes on.
  virtual void tell(NodeIndex node, const Order& order) = 0;
  /// Lets the nodes work until there are reports, or for `longest`.
  virtual std::vector<Report> run(Duration longest) = 0;
  /// For a node whose order has had a `stop_after`: each is called once, in this order, unless it is killed.
  virtual void await_stop(NodeIndex node) = 0;
  virtual void resume(NodeIndex node) = 0;
  /// No report of it comes afterwards.
  virtual void kill(NodeIndex node) = 0;

  [[nodiscard]] virtual bool is_tracing() const = 0;
  virtual void trace(const std::string& line) = 0;

 protected:
  ~Stage() = default;
};

/// Draws a program and runs it against the model. Throws a `Violation`.
void check_memory(Stage& stage, const Scale& scale, test::Rng& rng, Tally& tally);

}  // namespace weft::checker
