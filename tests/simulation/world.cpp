// Building the world, running its workers, and taking it apart.
#include "simulation/world.hpp"

#include "actors/worker/peer.hpp"

namespace weft::simulation {
namespace {

/// Longer than any timer that may be set, except that of a close, which must never be needed.
constexpr Duration longest_timer = 60ms;

Context draw_context(World& world, NodeIndex node, std::uint64_t eager_below) {
  Rng& rng = world.simulator.rng;
  world.history.message_credit[node] = rng.pick({16U, 16U, 24U});
  world.history.byte_credit[node] = rng.pick({0U, 150U, 600U, 4096U});
  const Settings settings{{"transports", "tcp"},
                          {"max_unexpected", std::to_string(world.history.message_credit[node])},
                          {"eager_credit", std::to_string(world.history.byte_credit[node])},
                          {"rendezvous_threshold", eager_below != 0 ? std::to_string(eager_below) : "auto"},
                          {"rendezvous_protocol", rng.pick({"auto", "auto", "direct", "read", "fragments"})},
                          {"packing", rng.pick({"auto", "auto", "always", "never"})},
                          {"max_allocated_message", "1 MiB"},
                          {"fallback", "allow"},
                          {"close_timeout", "3600s"},
                          {"log", "off"}};
  for (const auto& [name, value] : settings.entries())
    world.simulator.trace(node_names[node], ": ", name, " = ", value);
  return Context{settings};
}

}  // namespace

Node::Node(World& world, NodeIndex place)
    : index(place),
      eager_below(world.simulator.rng.pick({0U, 40U, 190U})),
      context(draw_context(world, place, eager_below)),
      heap(world.simulator.rng.one_in(6) ? nullptr : new std::byte[Arena::capacity]),
      region(heap ? context.register_memory({heap.get(), Arena::capacity}) : context.allocate(Arena::capacity)),
      arena(world.simulator, region.data()),
      worker(std::in_place, context,
             WorkerOptions{.mode = Mode::inline_progress, .on_peer_loss = OnPeerLoss::keep_waiting}),
      core(detail::Internals::core(*worker)),
      turns(world.simulator, world.longest_pause_, [this, &world](bool tends) { return world.turn(*this, tends); }) {
  core->loop().force_housekeeping(false);
  for (NodeIndex peer = 0; peer < node_count; ++peer) ports.emplace_back(world, place, peer);
}

World::World(Simulator& owner)
    : simulator(owner),
      longest_pause_(simulator.rng.pick<Duration>({1us, 10us, 200us})),
      keeps_states_(simulator.rng.one_in(2)) {
  simulator.require(detail::Clock::now() == detail::Clock::now(), "the clock is not the simulation's");
  for (NodeIndex index = 0; index < node_count; ++index)
    memory.add_words(index, nodes.emplace_back(*this, index).arena);
  for (NodeIndex one = 0; one < node_count; ++one) {
    for (NodeIndex other = one + 1; other < node_count; ++other) connect(one, other);
  }
}

void World::connect(NodeIndex one, NodeIndex other) {
  Port& here = nodes[one].ports[other];
  Port& there = nodes[other].ports[one];
  std::tie(here.endpoint, there.endpoint) =
      join(simulator, {node_names[one], nodes[one].context, *nodes[one].worker, here, here.ends},
           {node_names[other], nodes[other].context, *nodes[other].worker, there, there.ends});
  for (Port* port : {&here, &there}) port->early_signals = &detail::Peer::of(port->endpoint)->early_signals();
  here.memory = nodes[one].context.import_key(nodes[other].region.key());
  there.memory = nodes[other].context.import_key(nodes[one].region.key());
}

bool World::turn(Node& node, bool tends) {
  if (!node.worker) return false;
  simulator.begin_step();
  simulator.trace(node_names[node.index], " has a turn");
  node.core->loop().force_housekeeping(tends);
  const bool has_worked = node.worker->progress();
  observe();
  if (has_worked && after_work) after_work(node);
  return has_worked;
}

// Futures.

void World::observe() {
  memory.look_at_counters();
  memory.look_at_later_puts();
  std::erase_if(pending, [&](const std::unique_ptr<Pending>& future) {
    if (!future->is_ready()) return false;
    future->conclude(*this);
    return true;
  });
}

void World::on_completed(Call& call, const Error& failure) {
  simulator.trace("  #", call.number, failure ? " fails: " : " succeeds", failure.message());
  call.ended = simulator.step();
  call.end_time = simulator.now();
  call.failure = failure;
  if (call.has_failed_with(Errc::peer_lost)) simulator.reach("failed by a lost peer");
  if (call.has_failed_with(Errc::timed_out)) simulator.reach("timed out");
}

void World::stop(Pending& future, std::optional<Duration> deadline) {
  Call& call = future.call;
  const Duration delay = deadline.value_or(Duration{});
  simulator.trace(node_names[call.node], deadline ? " sets a deadline for #" : " cancels #", call.number);
  call.stop = deadline ? Errc::timed_out : Errc::cancelled;
  call.stop_time = simulator.now() + delay;
  call.stopped_after = history.last_call();
  if (future.is_close) history.sides[call.node][call.peer].is_cut = true;
  future.stop(*call.stop, delay);
  nodes[call.node].turns.wake_for_timer(delay);
  nodes[call.node].turns.wake_for_timer(delay + longest_timer);
}

// Faults.

void World::stall(NodeIndex index, Duration duration) {
  simulator.trace(node_names[index], " stalls for ", duration.count(), " ns");
  simulator.reach("a worker stalled");
  nodes[index].turns.stall(duration);
}

void World::lose_path(NodeIndex index, NodeIndex peer) {
  simulator.trace(node_names[index], " loses paths to ", node_names[peer]);
  history.sides[index][peer].has_lost_path = true;
  for_each_lane(nodes[index].ports[peer].ends, [](SimulatedLane& lane) { lane.lose_any_path(); });
}

void World::cut_network(NodeIndex index, NodeIndex peer) {
  simulator.trace("the network between ", node_names[index], " and ", node_names[peer], " is cut");
  simulator.reach("a network cut");
  history.sides[index][peer].is_lost = true;
  for (Port* port : {&nodes[index].ports[peer], &nodes[peer].ports[index]})
    for_each_lane(port->ends, [](SimulatedLane& lane) { lane.cut(); });
}

void World::destroy(NodeIndex index, bool is_killed) {
  Node& node = nodes[index];
  simulator.trace(node_names[index], is_killed ? " is killed" : " is destroyed");
  for (const ProtocolMetrics& used : node.worker->metrics().protocols) {
    const std::size_t milestone = Milestone::find(used.protocol);
    if (used.operations != 0 && milestone < milestone_names.size()) simulator.reach_index(milestone);
  }
  history.is_destroyed[index] = true;
  for (NodeIndex peer = 0; peer < node_count; ++peer) {
    Side& side = history.sides[index][peer];
    (is_killed ? side.is_lost : side.is_cut) |= side.ended == never;
    for_each_lane(node.ports[peer].ends, [&](SimulatedLane& lane) {
      if (is_killed) lane.kill();
      lane.hurry();
    });
  }
  std::vector<detail::WorkerCore*> others;
  for (const Node& other : nodes) {
    if (!history.is_destroyed[other.index]) others.push_back(other.core.get());
  }
  leaving_out(others, [&] { node.worker.reset(); });
  observe();
  for (const auto& future : pending)
    simulator.require(future->call.node != index, "#", future->call.number, " has outlived its worker");
}

// Checks.

void World::come_to_rest() {
  simulator.trace("all come to rest");
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    simulator.run_out();
    simulator.run_for(longest_timer);
    for (Node& node : nodes) {
      while (turn(node, true)) has_moved = true;
    }
    has_moved |= !simulator.is_idle();
  }
  check_at_rest(false);
}

void World::check_at_rest(bool is_drained) {
  for (const auto& future : pending) {
    const Call& call = future->call;
    simulator.require(!call.stop, "#", call.number, " hangs, though it was stopped");
    if (call.peer == anyone) continue;
    const bool has_ended =
        history.sides[call.node][call.peer].ended != never || history.sides[call.peer][call.node].ended != never;
    simulator.require(!has_ended, "#", call.number, " hangs, though its connection has ended");
    simulator.require(!future->is_close || !is_drained, "close #", call.number, " hangs");
  }
  for (const Node& node : nodes) {
    for (const Side& side : history.sides[node.index]) {
      const bool is_news = node.worker && side.ended != never && side.closed > side.ended;
      simulator.require(!is_news || side.was_told_down, node_names[node.index], " was not told of a peer that is down");
    }
  }
  messages.check_at_rest(is_drained);
  memory.check_at_rest(is_drained);
}

void World::check_nothing_is_kept() {
  for (Node& node : nodes) {
    const char* name = node_names[node.index];
    if (node.worker) {
      simulator.require(node.core->peers().empty(), name, " keeps a peer that nothing refers to");
      const Metrics metrics = node.worker->metrics();
      simulator.require(metrics.unexpected_messages == 0 && metrics.unexpected_bytes == 0, name,
                        " still holds messages");
    }
    // Slots are given out from the first on. A region has one key, and another if peers can map it.
    const auto& entries = node.core->domain.keys.public_table().entries;
    unsigned keys = 0;
    for (std::size_t slot = 0; entries[slot].generation != 0; ++slot) keys += entries[slot].generation % 2;
    simulator.require(keys == (node.heap ? 1 : 2), name, " has left a window open");
  }
}

void World::end() {
  for (Node& node : nodes) {
    simulator.begin_step();
    if (node.worker) destroy(node.index, false);
  }
  messages.check_at_end();
  memory.check_at_end();
  for (Node& node : nodes) {
    node.arena.check_at_end();
    simulator.require(node.core.use_count() == 1, "something keeps the worker of ", node_names[node.index], " alive");
    node.core.reset();
  }
  for (const auto& [call, state] : states_) {
    simulator.require(state->ready(), "#", call->number, " has completed twice");
    simulator.require(state->is_sole_holder(), "#", call->number, " is never freed");
  }
}

}  // namespace weft::simulation
