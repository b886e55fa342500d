// Drawing actions and faults, and then asking for everything that is still on its way.
#include "simulation/program.hpp"

#include "simulation/simulate.hpp"

namespace weft::simulation {

const std::array<Program::Action, 21> Program::actions{{
    {&Program::send, 16},
    {&Program::send_and_receive, 6, false},
    {&Program::send_active, 5},
    {&Program::flood, 2},
    {&Program::receive_into_buffer, 12},
    {&Program::receive_allocating, 3},
    {&Program::probe, 3, false},
    {&Program::claim, 2},
    {&Program::settle_claim, 3},
    {&Program::handle_late, 1},
    {&Program::put, 9},
    {&Program::put_cancel_put, 3, false},
    {&Program::read, 6},
    {&Program::wait_for_note, 2},
    {&Program::change_word, 4},
    {&Program::flush, 4},
    {&Program::revoke, 3},
    {&Program::stop, 10},
    {&Program::lose_path, 5},
    {&Program::stall, 1},
    {&Program::end_something, 2, false},
}};

void simulate(std::uint64_t seed, std::ostream* trace, Coverage& reach) {
  Simulator simulator{seed, trace};
  Program{simulator}.run(/*opens_with_burst=*/seed % 2 == 1);
  simulator.add_to(reach);
}

void Program::run(bool opens_with_burst) {
  for (Node& node : world_.nodes) begin(node);
  // Each seed leaves some actions out and favours others, which reaches further than the same mix every time.
  for (const Action& action : actions) deck_.insert(deck_.end(), action.weight * rng_.pick({0U, 1U, 1U, 3U}), &action);
  deck_.push_back(actions.data());
  longest_gap_ = rng_.pick<Duration>({2us, 30us, 400us});
  // A worker's first message always goes through its loop, so only the later bursts have immediate receives.
  for (unsigned bursts = opens_with_burst ? 3 : 0; bursts != 0; --bursts) {
    receive_burst(world_.nodes[0], 1);
    world_.come_to_rest();
  }
  world_.after_work = [this, one_in = rng_.pick({0U, 4U, 16U})](Node& node) {
    if (rng_.one_in(one_in)) interrupt(node);
  };
  for (auto count = 20 + rng_.below(60); count != 0; --count) {
    if (!rng_.one_in(3)) simulator_.run_for(rng_.up_to(rng_.one_in(40) ? 8ms : longest_gap_));
    if (rng_.one_in(60)) world_.come_to_rest();
    // Most of the traffic is between the same two, so that it meets.
    const NodeIndex node = rng_.one_in(4) ? 2 : rng_.below(2);
    if (world_.history.is_destroyed[node]) continue;
    simulator_.begin_step();
    act(node, false);
    world_.observe();
  }
  world_.come_to_rest();
  world_.after_work = nullptr;
  drain();
  part();
  world_.end();
}

void Program::act(NodeIndex index, bool is_in_handler) {
  const Action& action = *deck_[rng_.below(deck_.size())];
  if (is_in_handler && !action.suits_handlers) return;
  if (is_in_handler) simulator_.reach("posted from a handler");
  (this->*action.perform)(world_.nodes[index], draw_peer(index));
  world_.wake(index);
}

NodeIndex Program::draw_peer(NodeIndex index) {
  if (index == 2) return rng_.below(2);
  return rng_.one_in(4) ? 2 : 1 - index;
}

Call& Program::add_call(const Node& node, NodeIndex peer) {
  world_.history.begin(calls_.emplace_back(), node.index, peer);
  return calls_.back();
}

std::size_t Program::draw_size() { return rng_.below(rng_.pick({8U, 100U, 100U, 400U, 1200U})); }

std::uint64_t Program::draw_tag() { return rng_.pick<std::uint64_t>({0, 0, 1, 1, 2, (std::uint64_t{1} << 63U) | 1U}); }

/// The same bytes, named by their region or by their address.
MutableBuffer Program::buffer_of(const Node& node, const ArenaRange& range) {
  return rng_.one_in(2) ? MutableBuffer{node.region.slice(range.offset, range.size)} : MutableBuffer{range.bytes()};
}

// Stopping, closing and faults.

/// One of the node's last few futures, which are the likeliest to be in mid-flight.
void Program::stop(Node& node, NodeIndex /*peer*/) {
  auto skipped = rng_.pick({0, 0, 1, 2, 5});
  for (auto at = world_.pending.rbegin(); at != world_.pending.rend(); ++at) {
    Pending& future = **at;
    if (future.call.node != node.index || future.call.stop || future.is_ready() || skipped-- != 0) continue;
    return world_.stop(future, rng_.one_in(3) ? std::optional{rng_.up_to(200us)} : std::nullopt);
  }
}

/// Just after a worker has had work is when its operations are in mid-flight.
void Program::interrupt(Node& node) {
  simulator_.begin_step();
  const auto is_landing = [&](const std::unique_ptr<Pending>& future) {
    return future->call.node == node.index && !future->call.stop && future->landing != nullptr &&
           !future->landing->is_blank();
  };
  if (const auto landing = std::ranges::find_if(world_.pending, is_landing); landing != world_.pending.end()) {
    world_.stop(**landing, std::nullopt);
  } else if (interruptions_left_ != 0) {
    --interruptions_left_;
    const auto perform = rng_.pick({&Program::stop, &Program::revoke, &Program::lose_path, &Program::lose_path});
    (this->*perform)(node, draw_peer(node.index));
  }
  world_.observe();
}

Pending& Program::watch_end(Call& call, Future<void> future) {
  return world_.watch(call, std::move(future), [this, &call](const std::monostate* done) {
    const History& history = world_.history;
    const Side& here = history.sides[call.node][call.peer];
    const Side& there = history.sides[call.peer][call.node];
    if (done == nullptr) {
      // All who wait for the end hear that a close was stopped.
      const bool is_cut_short =
          here.is_cut && (call.has_failed_with(Errc::cancelled) || call.has_failed_with(Errc::timed_out));
      if (is_cut_short) simulator_.reach("a close cut short");
      return history.require_explained(call, is_cut_short);
    }
    const bool is_on_purpose = here.closed != never || there.closed != never || there.is_cut;
    simulator_.require(here.ended != never && is_on_purpose, "#", call.number, " reports a close that did not happen");
    if (!history.is_broken(call.node, call.peer)) simulator_.reach("closed gracefully");
  });
}

void Program::note_closing(const Node& node, NodeIndex peer) {
  Step& closed = world_.history.sides[node.index][peer].closed;
  closed = std::min(closed, simulator_.step());
}

void Program::close(Node& node, NodeIndex peer) {
  Call& call = add_call(node, peer);
  tell(call, "close to ", node_names[peer]);
  note_closing(node, peer);
  watch_end(call, node.ports[peer].endpoint.close()).is_close = true;
}

void Program::lose_path(Node& node, NodeIndex peer) { world_.lose_path(node.index, peer); }

void Program::stall(Node& node, NodeIndex /*peer*/) {
  world_.stall(node.index, rng_.pick<Duration>({300us, 3ms, 90ms}));
}

void Program::end_something(Node& node, NodeIndex peer) {
  const auto way = rng_.below(6);
  if (way < 3) return close(node, peer);
  if (way == 3) return world_.cut_network(node.index, peer);
  simulator_.reach(way == 4 ? Milestone{"a worker killed"} : "a worker destroyed");
  world_.destroy(node.index, way == 4);
}

// The end.

/// Asks for every message and note. Then no send, transfer, flush or close has anything left to wait for.
void Program::drain() {
  is_draining_ = true;
  on_each_worker([&](Node& node) {
    for (auto count = world_.messages.count_untaken(node.index); count != 0; --count)
      allocate_for(node, anyone, Match::any());
    for (auto count = world_.memory.count_untaken_notes(node.index); count != 0; --count) wait_for_note(node, anyone);
    for (NodeIndex peer = 0; peer < node_count; ++peer) handle_late(node, peer);
  });
  for (bool has_claims = true; std::exchange(has_claims, false);) {
    on_each_worker([&](Node& node) {
      while (!claims_[node.index].empty()) settle_claim(node, anyone);
    });
    world_.come_to_rest();
    for (const Node& node : world_.nodes) has_claims |= node.worker && !claims_[node.index].empty();
  }
  world_.check_at_rest(true);
  for (const auto& [call, move] : counter_waits_)
    simulator_.require(call->has_ended() || !move->is_signalled, "#", call->number, " hangs, though its counter moved");
}

/// Closes the connections, or drops their endpoints, which must come to the same.
void Program::part() {
  for (std::deque<HeldClaim>& claims : claims_) claims.clear();
  grants_.clear();
  on_each_worker([&](Node& node) {
    for (NodeIndex peer = 0; peer < node_count; ++peer) {
      // A receive that names its source holds a handle too, so one side of each connection calls `close`.
      if (peer > node.index || (peer != node.index && rng_.one_in(3))) close(node, peer);
    }
  });
  for (Node& node : world_.nodes) {
    for (NodeIndex peer = 0; peer < node_count; ++peer) {
      note_closing(node, peer);
      node.ports[peer].endpoint = {};
    }
  }
  world_.come_to_rest();
  world_.check_at_rest(true);
  world_.check_nothing_is_kept();
}

}  // namespace weft::simulation
