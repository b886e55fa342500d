// The random program of one seed: what the three applications call, through the public API alone, and the faults that
// befall them. An action is given a worker and one of its peers.
#pragma once

#include "simulation/world.hpp"

namespace weft::simulation {

class Program {
 public:
  explicit Program(Simulator& simulator) : simulator_(simulator), rng_(simulator.rng), world_(simulator) {}
  void run(bool opens_with_burst);

 private:
  struct Action {
    void (Program::*perform)(Node& node, NodeIndex peer);
    std::size_t weight;
    bool suits_handlers = true;
  };
  static const std::array<Action, 21> actions;

  struct HeldClaim {
    SentMessage* sent;
    Claim claim;
  };
  struct HeldGrant {
    RmaCall* move;
    Grant grant;
  };

  void act(NodeIndex index, bool is_in_handler);
  NodeIndex draw_peer(NodeIndex index);
  Call& add_call(const Node& node, NodeIndex peer);

  template <class... Parts>
  void tell(const Call& call, const Parts&... parts) {
    simulator_.trace(node_names[call.node], ": #", call.number, " ", parts...);
  }
  /// Records which of its two forms an operation took. The immediate one gives a future that has no state.
  template <class T>
  void note_form(const Future<T>& future, Milestone immediate, Milestone queued) {
    if (future.detail_state() == nullptr) simulator_.reach(immediate);
    if (!future.ready()) simulator_.reach(queued);
  }
  std::size_t draw_size();
  std::uint64_t draw_tag();
  MutableBuffer buffer_of(const Node& node, const ArenaRange& range);

  // Sending.
  const SentMessage& post_message(Node& node, NodeIndex peer, std::size_t wanted_size, bool is_active);
  void send(Node& node, NodeIndex peer);
  void send_active(Node& node, NodeIndex peer);
  void flood(Node& node, NodeIndex peer);

  // Receiving.
  Receive& add_receive(const Node& node, NodeIndex peer, Receive::Kind kind, const Match& match);
  Match draw_match(const Node& node, NodeIndex peer);
  void watch_receive(Receive& receive, Future<Message> future);
  void send_and_receive(Node& node, NodeIndex peer);
  void receive_burst(Node& node, NodeIndex peer);
  void receive_into_buffer(Node& node, NodeIndex peer);
  void receive_matching(Node& node, NodeIndex peer, const Match& match);
  void receive_allocating(Node& node, NodeIndex peer);
  void allocate_for(const Node& node, NodeIndex peer, const Match& match);
  void probe(Node& node, NodeIndex peer);
  void claim(Node& node, NodeIndex peer);
  void settle_claim(Node& node, NodeIndex peer);

  // Handlers.
  void handle_whole(Node& node, std::uint16_t id);
  void handle_late(Node& node, NodeIndex peer);
  void begin(Node& node);

  // Memory.
  std::vector<Element> load(RmaCall& move, Node& node, Node& target);
  Signal draw_signal(RmaCall& move, const Node& node, Node& target);
  void post_move(Node& node, NodeIndex peer, bool is_put);
  void put(Node& node, NodeIndex peer);
  void put_cancel_put(Node& node, NodeIndex peer);
  void read(Node& node, NodeIndex peer);
  void wait_for_counter(const Node& node, const RmaCall& move);
  void wait_for_note(Node& node, NodeIndex peer);
  void change_word(Node& node, NodeIndex peer);
  void flush(Node& node, NodeIndex peer);
  void revoke(Node& node, NodeIndex peer);

  // Stopping, closing and faults.
  void stop(Node& node, NodeIndex peer);
  void interrupt(Node& node);
  Pending& watch_end(Call& call, Future<void> future);
  void note_closing(const Node& node, NodeIndex peer);
  void close(Node& node, NodeIndex peer);
  void lose_path(Node& node, NodeIndex peer);
  void stall(Node& node, NodeIndex peer);
  void end_something(Node& node, NodeIndex peer);

  // The end.
  template <class Visit>
  void on_each_worker(Visit visit) {
    for (Node& node : world_.nodes) {
      if (!node.worker) continue;
      simulator_.begin_step();
      visit(node);
      world_.observe();
      world_.wake(node.index);
    }
  }
  void drain();
  void part();

  Simulator& simulator_;
  Rng& rng_;
  World world_;
  std::vector<const Action*> deck_;
  std::deque<Call> calls_;
  std::array<std::deque<HeldClaim>, node_count> claims_;
  std::vector<HeldGrant> grants_;
  std::vector<std::pair<const Call*, const RmaCall*>> counter_waits_;
  Duration longest_gap_{};
  unsigned interruptions_left_ = 12;
  bool has_flooded_ = false;
  bool is_draining_ = false;
};

}  // namespace weft::simulation
