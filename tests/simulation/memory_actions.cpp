// The program's puts, reads, signals, atomics, flushes and revocations.
#include "simulation/program.hpp"

namespace weft::simulation {

/// Fills in the elements, and gives the list. The remote side lies behind the region's key, a grant, or both.
std::vector<Element> Program::load(RmaCall& move, Node& node, Node& target) {
  move.elements.resize(rng_.pick({1U, 1U, 1U, 3U, 7U, 0U, 0U}));
  const std::size_t first_granted = rng_.one_in(2) ? move.elements.size() : rng_.below(move.elements.size() / 2 + 1);
  Arena& from = (move.is_put ? node : target).arena;
  Arena& to = (move.is_put ? target : node).arena;
  for (std::size_t index = 0; index < move.elements.size(); ++index) {
    RmaElement& element = move.elements[index];
    const std::size_t size = move.elements.size() == 1 ? draw_size() : draw_size() / 3;
    const bool adjoins = rng_.one_in(3);
    element.pattern = move.number * 8 + index;
    element.source = from.source(move.number, element.pattern, size, adjoins);
    element.destination = to.destination(move.number, size, adjoins);
    element.is_granted = index >= first_granted;
  }

  const auto remote_of = [&](const RmaElement& element) { return move.is_put ? element.destination : element.source; };
  RemoteRegion granted;
  std::size_t start = 0;
  if (first_granted < move.elements.size()) {
    if (first_granted != 0) simulator_.reach("a list behind two keys");
    start = remote_of(move.elements[first_granted]).offset;
    const ArenaRange last = remote_of(move.elements.back());
    Grant grant =
        target.region.grant(start, last.offset + last.size - start, move.is_put ? Access::write : Access::read);
    granted = node.context.import_key(grant.key());
    grants_.push_back({&move, std::move(grant)});
  }
  std::vector<Element> list;
  for (const RmaElement& element : move.elements) {
    const ArenaRange& local = move.is_put ? element.source : element.destination;
    const std::size_t offset = remote_of(element).offset;
    list.emplace_back(node.region.slice(local.offset, local.size),
                      element.is_granted ? granted.slice(offset - start, local.size)
                                         : node.ports[target.index].memory.slice(offset, local.size));
  }
  if (list.size() > 2 && rng_.one_in(2)) std::swap(list[1], list.back());
  return list;
}

Signal Program::draw_signal(RmaCall& move, const Node& node, Node& target) {
  move.signal =
      rng_.pick({RmaCall::Signal::none, RmaCall::Signal::none, RmaCall::Signal::counter, RmaCall::Signal::note});
  if (move.signal == RmaCall::Signal::none) return {};
  if (move.signal == RmaCall::Signal::note) return Signal::note(move.number);
  move.counter = target.arena.destination(move.number, 8);
  return Signal::add(node.ports[target.index].memory.slice(move.counter.offset, 8), move.number);
}

void Program::post_move(Node& node, NodeIndex peer, bool is_put) {
  Node& target = world_.nodes[peer];
  RmaCall& move = world_.memory.add_move(node.index, peer);
  move.is_put = is_put;
  move.must_be_visible = is_put && rng_.one_in(4);
  move.is_dropped = is_put && rng_.one_in(5);
  const std::vector<Element> list = load(move, node, target);
  const Signal signal = draw_signal(move, node, target);
  move.stands_alone = is_put && list.empty() && move.signal == RmaCall::Signal::note && rng_.one_in(3);
  move.is_dropped &= !move.is_bare_note();  // A flush would report it with the code of any earlier failure.
  constexpr std::array signals{"", ", with a counter", ", with a note"};
  tell(move, is_put ? "put to " : "read from ", node_names[peer], ", ", list.size(), " elements",
       signals.at(static_cast<std::size_t>(move.signal)), move.must_be_visible ? ", until visible" : "",
       move.is_dropped ? ", future dropped" : "", move.stands_alone ? ", by notify" : "");

  const Endpoint& endpoint = node.ports[peer].endpoint;
  const Completion completion = move.must_be_visible ? Completion::visible_at_target : Completion::source_reusable;
  Future<void> moved;
  if (move.stands_alone) {
    moved = endpoint.notify(move.number, completion);
  } else if (list.size() == 1) {
    const MutableBuffer local = buffer_of(node, is_put ? move.elements[0].source : move.elements[0].destination);
    moved =
        is_put ? endpoint.put(local, list[0].remote, signal, completion) : endpoint.read(local, list[0].remote, signal);
  } else {
    moved = is_put ? endpoint.put(list, signal, completion) : endpoint.read(list, signal);
  }
  if (is_put) note_form(moved, "an immediate put", "a queued put");
  if (!is_put) note_form(moved, "an immediate read", "a queued read");
  if (!move.is_dropped)
    world_.watch(move, std::move(moved), [this, &move](std::monostate* /*done*/) { world_.memory.on_moved(move); });
  if (move.signal == RmaCall::Signal::counter && !world_.history.is_destroyed[peer] && rng_.one_in(2))
    wait_for_counter(target, move);
}

void Program::put(Node& node, NodeIndex peer) { post_move(node, peer, true); }

/// What an engine does when it aborts a request and serves the next.
void Program::put_cancel_put(Node& node, NodeIndex peer) {
  const std::size_t watched = world_.pending.size();
  put(node, peer);
  if (world_.pending.size() > watched) world_.stop(*world_.pending[watched], std::nullopt);
  put(node, peer);
}

void Program::read(Node& node, NodeIndex peer) { post_move(node, peer, false); }

void Program::wait_for_counter(const Node& node, const RmaCall& move) {
  Call& call = add_call(node, anyone);
  tell(call, "wait for the counter of #", move.number);
  counter_waits_.emplace_back(&call, &move);
  world_.watch(call, node.worker->wait_counter(node.region.slice(move.counter.offset, 8), move.number),
               [this, &call, &move](const std::uint64_t* seen) {
                 if (seen == nullptr) return world_.history.require_explained(call);
                 simulator_.require(move.is_signalled && *seen == move.number, "#", call.number, " woke too early");
                 simulator_.reach("a counter awaited");
               });
}

void Program::wait_for_note(Node& node, NodeIndex /*peer*/) {
  Call& call = add_call(node, anyone);
  tell(call, "next_note");
  world_.watch(call, node.worker->next_note(), [this, &call](Note* note) {
    if (note == nullptr) return world_.history.require_explained(call);
    world_.memory.on_note_taken(call.node, note->source.name(), note->id());
  });
}

void Program::change_word(Node& node, NodeIndex peer) {
  using Kind = AtomicCall::Kind;
  const Kind kind = rng_.pick({Kind::add, Kind::add, Kind::swap, Kind::compare_swap});
  AtomicCall* change = world_.memory.add_word_change(node.index, peer, kind);
  if (change == nullptr) return;
  constexpr std::array verbs{"fetch_add", "swap", "compare_swap"};
  tell(*change, verbs.at(static_cast<std::size_t>(kind)), " on ", node_names[peer]);
  const Port& port = node.ports[peer];
  const RemoteSlice word = port.memory.slice(world_.memory.word_of(*change).offset, 8);
  Future<std::uint64_t> changed;
  if (kind == Kind::add) changed = port.endpoint.fetch_add(word, change->operand);
  if (kind == Kind::swap) changed = port.endpoint.swap(word, change->operand);
  if (kind == Kind::compare_swap) changed = port.endpoint.compare_swap(word, change->expected, change->operand);
  note_form(changed, "an immediate atomic", "a queued atomic");
  world_.watch(*change, std::move(changed), [this, change](const std::uint64_t* before) {
    world_.memory.on_word_changed(*change, before != nullptr ? *before : 0);
  });
}

void Program::flush(Node& node, NodeIndex peer) {
  Call& call = world_.memory.add_flush(node.index, peer);
  tell(call, "flush to ", node_names[peer]);
  world_.watch(call, node.ports[peer].endpoint.flush(), [this, &call](const std::monostate* done) {
    world_.memory.on_flushed(call);
    if (done != nullptr) world_.messages.on_flushed(call);
  });
}

void Program::revoke(Node& /*node*/, NodeIndex /*peer*/) {
  if (grants_.empty()) return;
  HeldGrant& held = grants_.back();
  simulator_.trace(node_names[held.move->peer], " revokes the grant of #", held.move->number);
  Future<void> revoked = held.grant.revoke();
  simulator_.require(revoked.ready() && revoked.result(), "a revocation waits, though no peer is in mid-copy");
  RmaCall& move = *held.move;
  grants_.pop_back();
  world_.memory.on_revoked(move);
  if (!move.is_dropped || world_.history.is_destroyed[move.node]) return;
  flush(world_.nodes[move.node], move.peer);
  world_.wake(move.node);
}

}  // namespace weft::simulation
