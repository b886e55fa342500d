// The program's sends, receives and handlers.
#include "simulation/program.hpp"

namespace weft::simulation {
namespace {

/// Active messages: one id has a handler for whole messages, and one for headers. Those from `first_late_id` on get
/// theirs late. Each of these has one sender, since the order among senders that have waited follows addresses.
constexpr std::uint16_t whole_id = 0;
constexpr std::uint16_t header_id = 1;
constexpr std::uint16_t first_late_id = 2;

}  // namespace

// Sending.

const SentMessage& Program::post_message(Node& node, NodeIndex peer, std::size_t wanted_size, bool is_active) {
  SentMessage& sent =
      world_.messages.add_message(node.index, peer, node.arena, world_.messages.free_size(peer, wanted_size));
  sent.is_active = is_active;
  sent.is_synchronous = !is_active && rng_.one_in(6);
  sent.tag =
      is_active ? rng_.pick<std::uint64_t>({whole_id, whole_id, header_id, first_late_id + node.index}) : draw_tag();
  const char* verb = sent.is_synchronous ? "send_sync" : "send";
  tell(sent, is_active ? "send_active" : verb, " to ", node_names[peer], ", tag ", sent.tag, ", ", sent.payload.size,
       " bytes");
  const Endpoint& endpoint = node.ports[peer].endpoint;
  const ConstBuffer payload = buffer_of(node, sent.payload);
  Future<void> future;
  if (is_active) {
    future = endpoint.send_active(static_cast<std::uint16_t>(sent.tag), detail::bytes_of(sent.number), payload);
  } else {
    future = sent.is_synchronous ? endpoint.send_sync({sent.tag}, payload) : endpoint.send({sent.tag}, payload);
  }
  note_form(future, "an immediate send", "a queued send");
  world_.watch(sent, std::move(future), [this, &sent](std::monostate* /*done*/) { world_.messages.on_sent(sent); });
  return sent;
}

void Program::send(Node& node, NodeIndex peer) { post_message(node, peer, draw_size(), false); }

void Program::send_active(Node& node, NodeIndex peer) { post_message(node, peer, draw_size(), true); }

void Program::flood(Node& node, NodeIndex peer) {
  if (std::exchange(has_flooded_, true)) return;
  for (auto count = 12 + rng_.below(12); count != 0; --count) post_message(node, peer, 0, rng_.one_in(8));
}

// Receiving.

Receive& Program::add_receive(const Node& node, NodeIndex peer, Receive::Kind kind, const Match& match) {
  Receive& receive = world_.messages.add_receive(node.index, match.source ? peer : anyone, kind);
  receive.tag = match.tag.value;
  receive.mask = match.mask;
  constexpr std::array verbs{"receive", "allocating receive", "claim", "probe"};
  tell(receive, verbs.at(static_cast<std::size_t>(kind)), " from ", node_names[receive.peer], ", tag ", receive.tag,
       ", mask ", receive.mask);
  return receive;
}

Match Program::draw_match(const Node& node, NodeIndex peer) {
  const std::uint64_t mask = rng_.one_in(4)
                                 ? rng_.below(64)
                                 : rng_.pick<std::uint64_t>({Match::all_bits, Match::all_bits, 0, ~std::uint64_t{1}});
  const Match match{Tag{draw_tag()}, mask};
  return rng_.one_in(2) ? match.from(node.ports[peer].endpoint) : match;
}

void Program::watch_receive(Receive& receive, Future<Message> future) {
  note_form(future, "an immediate receive", "a queued receive");
  world_
      .watch(receive, std::move(future), [this, &receive](Message* got) { world_.messages.on_received(receive, got); })
      .landing = &receive.buffer;
}

/// A send, and soon a receive that fits it, which a worker that is busy meanwhile may find in its lane.
void Program::send_and_receive(Node& node, NodeIndex peer) {
  const SentMessage& sent = post_message(node, peer, draw_size(), false);
  Node& receiver = world_.nodes[peer];
  if (!receiver.worker) return;
  world_.observe();
  world_.wake(node.index);
  const Duration gap = rng_.up_to(3 * longest_gap_);
  if (rng_.one_in(2)) world_.stall(peer, gap);
  simulator_.run_for(gap);
  simulator_.begin_step();
  receive_matching(receiver, node.index, Match{Tag{sent.tag}}.from(receiver.ports[node.index].endpoint));
  world_.wake(peer);
}

/// Sends some messages to a worker that is stalled, and then has that receive them one by one. A receive is immediate
/// only while no other is waiting, which is rare once a seed is under way.
void Program::receive_burst(Node& node, NodeIndex peer) {
  constexpr Duration longest_delivery = 4ms;
  world_.stall(peer, longest_delivery);
  std::vector<std::uint64_t> tags(1 + rng_.below(4));
  simulator_.begin_step();
  for (std::uint64_t& tag : tags) tag = post_message(node, peer, rng_.below(rng_.pick({40U, 200U})), false).tag;
  world_.observe();
  world_.wake(node.index);
  simulator_.run_for(longest_delivery);
  Node& receiver = world_.nodes[peer];
  for (const std::uint64_t tag : tags) {
    simulator_.begin_step();
    receive_matching(receiver, node.index, Match{Tag{tag}}.from(receiver.ports[node.index].endpoint));
    world_.observe();
  }
  world_.wake(peer);
}

void Program::receive_into_buffer(Node& node, NodeIndex peer) { receive_matching(node, peer, draw_match(node, peer)); }

void Program::receive_matching(Node& node, NodeIndex peer, const Match& match) {
  Receive& receive = add_receive(node, peer, Receive::Kind::into_buffer, match);
  receive.buffer = node.arena.destination(receive.number, rng_.one_in(4) ? draw_size() : 1300);
  watch_receive(receive, node.worker->receive(match, buffer_of(node, receive.buffer)));
}

void Program::receive_allocating(Node& node, NodeIndex peer) { allocate_for(node, peer, draw_match(node, peer)); }

void Program::allocate_for(const Node& node, NodeIndex peer, const Match& match) {
  Receive& receive = add_receive(node, peer, Receive::Kind::allocating, match);
  world_.watch(receive, node.worker->receive(match), [this, &receive](OwnedMessage* got) {
    world_.messages.on_received(receive, got, got != nullptr ? got->bytes : std::span<std::byte>{});
  });
}

void Program::probe(Node& node, NodeIndex peer) {
  // A probe gives its worker a turn first, so it counts as posted after whatever a handler posts in that turn.
  const Match match = draw_match(node, peer);
  Future<std::optional<Message>> future = node.worker->probe(match);
  Receive& receive = add_receive(node, peer, Receive::Kind::probe, match);
  simulator_.require(future.ready(), "a probe waits");
  world_.watch(receive, std::move(future), [this, &receive](std::optional<Message>* got) {
    world_.messages.on_received(receive, got != nullptr && *got ? &**got : nullptr);
  });
}

void Program::claim(Node& node, NodeIndex peer) {
  const Match match = draw_match(node, peer);
  Receive& receive = add_receive(node, peer, Receive::Kind::claim, match);
  world_.watch(receive, node.worker->claim(match), [this, &receive](Claim* got) {
    world_.messages.on_received(receive, got != nullptr ? &got->message() : nullptr);
    if (got != nullptr) claims_[receive.node].push_back({receive.found, std::move(*got)});
  });
}

void Program::settle_claim(Node& node, NodeIndex /*peer*/) {
  std::deque<HeldClaim>& claims = claims_[node.index];
  if (claims.empty()) return;
  HeldClaim held = std::move(claims.front());
  claims.pop_front();
  SentMessage& sent = *held.sent;
  if (rng_.one_in(4)) {
    simulator_.trace(node_names[node.index], " drops its claim on #", sent.number);
    simulator_.reach("a claim discarded");
    return world_.messages.on_discarded(sent);
  }
  Receive& receive = world_.messages.add_receive(node.index, sent.node, Receive::Kind::of_claim);
  tell(receive, "receive of the claim on #", sent.number);
  receive.found = &sent;
  receive.buffer = node.arena.destination(receive.number, sent.payload.size / rng_.pick({1U, 1U, 1U, 2U}));
  watch_receive(receive, node.worker->receive(std::move(held.claim), buffer_of(node, receive.buffer)));
}

// Handlers.

void Program::handle_whole(Node& node, std::uint16_t id) {
  node.worker->on_active_message(id, [this, &node, id](const ActiveMessage& message) {
    world_.messages.on_handled(node.index, {message.source, Tag{id}, message.payload.size()}, message.header,
                               &message.payload);
    if (!is_draining_ && !world_.history.is_destroyed[node.index] && rng_.one_in(2)) act(node.index, true);
  });
}

void Program::handle_late(Node& node, NodeIndex peer) {
  simulator_.trace(node_names[node.index], " sets the late handler for ", node_names[peer]);
  handle_whole(node, static_cast<std::uint16_t>(first_late_id + peer));
}

void Program::begin(Node& node) {
  handle_whole(node, whole_id);
  node.worker->on_active_header(header_id, [this, &node](std::span<const std::byte> header, Claim given) {
    SentMessage& sent = world_.messages.on_handled(node.index, given.message(), header, nullptr);
    claims_[node.index].push_back({&sent, std::move(given)});
    if (!world_.history.is_destroyed[node.index] && (is_draining_ || rng_.one_in(2))) settle_claim(node, anyone);
  });
  node.worker->on_peer_down([this, &node](const Endpoint& endpoint, const Error& /*cause*/) {
    const auto peer = static_cast<NodeIndex>(std::ranges::find(node_names, endpoint.name()) - node_names.begin());
    Side& side = world_.history.sides[node.index].at(peer);
    simulator_.require(side.ended != never && !std::exchange(side.was_told_down, true), node_names[node.index],
                       " was told wrongly, or twice, that ", node_names[peer], " is down");
    simulator_.reach("told of a peer that is down");
  });
  for (NodeIndex peer = 0; peer < node_count; ++peer) {
    if (peer != node.index) watch_end(add_call(node, peer), node.ports[peer].endpoint.closed());
  }
}

}  // namespace weft::simulation
