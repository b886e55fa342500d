// Gives orders, and shows them and all reports to the model. It knows who stands still, and what counts as a hang.
#pragma once

#include "checker/stage.hpp"
#include "checker/words.hpp"

namespace weft::checker {

class Director {
 public:
  Director(Stage& stage, Tally& tally) : stage_(stage), tally_(tally), model_(tally) {}

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] bool is_stopped(NodeIndex node) const { return stopped_[node]; }

  void start(const Part& part);
  const Call& order(NodeIndex node, const Order& order);
  /// Returns once a node that has been told to stop has done so.
  void await_stop(NodeIndex node);
  void resume(NodeIndex node);
  void resume_all();
  void kill(NodeIndex node);

  /// Lets the nodes work until there are reports, or for `longest`. Says whether there were any.
  bool pause(Duration longest);
  /// Waits for a call that needs only its own node, and leaves the others as they are.
  const Call& await_alone(const Call& call);
  /// Waits for a call that needs the owner too.
  const Call& await(const Call& call);
  void await_signal(const Call& move);

 private:
  void wait_until(const Call& call, const Time& known, std::string_view complaint);
  void trace(const auto&... parts) {
    if (stage_.is_tracing()) stage_.trace(in_words(parts...));
  }

  Stage& stage_;
  Tally& tally_;
  Model model_;
  std::bitset<most_nodes> stopped_;
  std::bitset<most_nodes> stopping_;  // Those of them that may still be running.
};

}  // namespace weft::checker
