// The checker's random program. Its steps are single calls and faults, and the short stories in which a serving engine
// aborts a request and uses its blocks again. The pool is so small that they all meet.
#include "checker/director.hpp"

#include <algorithm>

namespace weft::checker {
namespace {

Blocks run_of(std::size_t first, std::size_t count) {
  Blocks blocks;
  for (std::size_t block = first; block < first + count; ++block) blocks.push_back(static_cast<std::uint32_t>(block));
  return blocks;
}

class Program {
 public:
  Program(Stage& stage, const Scale& scale, test::Rng& rng, Tally& tally)
      : director_(stage, tally),
        model_(director_.model()),
        scale_(scale),
        rng_(rng),
        tally_(tally),
        nodes_(rng.pick<NodeIndex>({3, most_nodes})),
        block_size_(pick(scale.block_sizes)),
        pace_(pick(scale.paces)) {}

  void run() {
    director_.start({owner, block_size_, pick(scale_.peer_memory)});
    counters_ = &director_.await(director_.order(owner, {.verb = Verb::share_counters}));
    renew(owner);
    for (NodeIndex peer = 1; peer < nodes_; ++peer) start_peer(peer);

    const std::vector<Step> deck = draw_deck();
    while (model_.calls().size() < scale_.orders) {
      const NodeIndex peer = 1 + rng_.below(nodes_ - 1);
      if (director_.is_stopped(peer) && !rng_.one_in(3)) continue;
      director_.resume(peer);
      if (model_.connection_of(peer).is_ending) reconnect(peer);
      (this->*pick(deck))(peer);
      director_.pause(draw_gap());
    }
    come_to_rest();
    if (rng_.one_in(4)) kill_owner();
    for (NodeIndex peer = 1; peer < nodes_; ++peer) director_.await(director_.order(peer, {.verb = Verb::audit}));
  }

 private:
  /// Each is given a peer that runs and is connected.
  using Step = void (Program::*)(NodeIndex peer);

  /// Each seed leaves some steps out and favours others, which reaches further than the same mix every time.
  std::vector<Step> draw_deck() {
    constexpr std::array<std::pair<Step, std::size_t>, 17> steps{{
        {&Program::put, 10},
        {&Program::read, 6},
        {&Program::cancel, 5},
        {&Program::flush, 2},
        {&Program::send_note, 3},
        {&Program::look, 4},
        {&Program::grant, 3},
        {&Program::take_back, 3},
        {&Program::renew, 1},
        {&Program::abort_and_put_again, 4},
        {&Program::abort_and_hand_over, 4},
        {&Program::stop_in_mid_move, 3},
        {&Program::stop_owner, 2},
        {&Program::resume_owner, 3},
        {&Program::reconnect, 1},
        {&Program::cut, 1},
        {&Program::kill, 1},
    }};
    std::vector<Step> deck{&Program::put};
    for (const auto& [step, weight] : steps) deck.insert(deck.end(), weight * rng_.pick({0U, 1U, 1U, 3U}), step);
    return deck;
  }

  // Drawing.

  template <class T>
  T pick(const std::vector<T>& choices) {
    return choices[rng_.below(choices.size())];
  }
  Duration draw_delay() { return 1ns + rng_.up_to(pace_ / rng_.pick({1, 1, 4, 16})); }
  Duration draw_gap() { return rng_.one_in(2) ? Duration{} : draw_delay(); }

  /// Some of the numbers below `limit`.
  Blocks draw_places(std::size_t limit, bool is_run, std::size_t least = 1) {
    const std::size_t count = std::min(limit, least + rng_.below(most_blocks_in_move - least + 1));
    if (is_run) return run_of(rng_.below(limit - count + 1), count);
    Blocks places;
    while (places.size() < count) {
      const auto place = static_cast<std::uint32_t>(rng_.below(limit));
      if (std::ranges::find(places, place) == places.end()) places.push_back(place);
    }
    return places;
  }

  /// Mostly one that works.
  const Call& draw_key() {
    const Call* key = pick(keys_);
    while (model_.is_ending(*key) && !rng_.one_in(12)) key = pick(keys_);
    return *key;
  }

  Order draw_move(Verb verb, const Call& key, std::size_t least_blocks = 1) {
    Order move{.verb = verb, .key = key.number, .key_bytes = key.key_bytes, .is_table_key = key.form == Form::pages};
    move.form = move.is_table_key ? Form::pages : rng_.pick({Form::single, Form::list, Form::pages});
    move.places = draw_places(key.blocks.size(), move.form == Form::single, least_blocks);
    for (const std::size_t place : move.places) move.blocks.push_back(key.blocks[place]);
    move.signal = rng_.pick({SignalKind::none, SignalKind::none, SignalKind::counter, SignalKind::note});
    move.must_be_visible = verb == Verb::put && rng_.one_in(3);
    if (rng_.one_in(5)) move.timeout = draw_delay();
    return move;
  }

  /// Of the calls on the peer's endpoints, in the order given.
  [[nodiscard]] std::vector<const Call*> open_calls(NodeIndex peer) const {
    std::vector<const Call*> open;
    for (const Call& call : model_.calls()) {
      const bool is_on_endpoint = call.is_move() || call.verb == Verb::notify || call.verb == Verb::flush;
      if (call.node == peer && call.is_open() && is_on_endpoint) open.push_back(&call);
    }
    return open;
  }

  // Single calls.

  const Call& post(NodeIndex peer, Order order) {
    for (auto open = open_calls(peer); open.size() >= most_moves_of_peer; open = open_calls(peer))
      director_.await(*open.front());
    order.counters = counters_->key_bytes;
    const Call& call = director_.order(peer, order);
    if (call.signal == SignalKind::counter) {
      const Blocks written = call.verb == Verb::put ? call.blocks : Blocks{};
      director_.order(owner, {.verb = Verb::await_counter, .subject = call.number, .blocks = written});
    }
    return call;
  }

  void put(NodeIndex peer) { post(peer, draw_move(Verb::put, draw_key())); }
  void read(NodeIndex peer) { post(peer, draw_move(Verb::read, draw_key())); }
  void flush(NodeIndex peer) { post(peer, {.verb = Verb::flush}); }
  void send_note(NodeIndex peer) { post(peer, draw_note()); }

  /// A bare note, or one by `notify`.
  Order draw_note() {
    Order note{.verb = rng_.one_in(3) ? Verb::notify : Verb::put, .form = Form::list, .signal = SignalKind::note};
    note.must_be_visible = rng_.one_in(3);
    if (rng_.one_in(5)) note.timeout = draw_delay();
    return note;
  }

  void cancel(NodeIndex peer) {
    const std::vector<const Call*> open = open_calls(peer);
    if (!open.empty()) director_.order(peer, {.verb = Verb::cancel, .subject = pick(open)->number});
  }

  void look(NodeIndex /*peer*/) { director_.order(owner, {.verb = Verb::look, .blocks = run_of(0, pool_blocks)}); }

  void grant(NodeIndex /*peer*/) {
    Order order{.verb = Verb::grant, .subject = pool_->number, .form = rng_.pick({Form::single, Form::pages})};
    order.blocks = draw_places(pool_blocks, order.form == Form::single);
    keys_.push_back(&director_.await_alone(director_.order(owner, order)));
  }

  void renew(NodeIndex /*peer*/) {
    Order order{.verb = Verb::renew, .blocks = run_of(0, pool_blocks), .memory = pick(scale_.pool_memory)};
    if (pool_ != nullptr) order.subject = pool_->number;
    pool_ = &director_.await_alone(director_.order(owner, order));
    std::erase_if(keys_,
                  [&](const Call* key) { return key->subject != order.subject && key->number != order.subject; });
    keys_.push_back(pool_);
  }

  // Stories.

  void take_back(NodeIndex peer) { withdraw(draw_key(), peer); }

  /// The owner ends a key, whoever may be using it, and gives its blocks a new use.
  void withdraw(const Call& key, NodeIndex peer) {
    const auto is_using = [&](const Call& call) { return call.key == key.number && !call.has_ended(); };
    if (std::ranges::any_of(model_.calls(), is_using)) ++tally_["a key withdrawn under a move"];
    if (key.verb == Verb::renew) return renew(peer);
    director_.await_alone(director_.order(owner, {.verb = Verb::revoke, .subject = key.number}));
    if (director_.is_stopped(peer)) ++tally_["revoked while a peer stood still"];
    reuse(key.blocks);
  }

  void reuse(const Blocks& blocks) {
    director_.await_alone(director_.order(owner, {.verb = Verb::write, .blocks = blocks}));
  }

  /// Looks at blocks once whatever might still land in them has had some time.
  void look_later(const Blocks& blocks) {
    director_.pause(pace_);
    director_.await_alone(director_.order(owner, {.verb = Verb::look, .blocks = blocks}));
  }

  /// Posts a put and stops it, often while the owner stands still, and waits for its future.
  const Call& abort_put(NodeIndex peer) {
    const Order order = draw_move(Verb::put, draw_key());
    if (rng_.one_in(2)) stop_owner(peer);
    const Call& put = post(peer, order);
    director_.pause(draw_gap());
    if (put.timeout == Duration{}) director_.order(peer, {.verb = Verb::cancel, .subject = put.number});
    return director_.await_alone(put);
  }

  void abort_and_put_again(NodeIndex peer) {
    const Call& aborted = abort_put(peer);
    Order again = aborted;
    again.timeout = {};
    again.must_be_visible = true;
    // A short put may take a quicker way.
    if (rng_.one_in(2)) {
      const std::size_t kept = rng_.below(aborted.blocks.size());
      again.blocks = run_of(aborted.blocks[kept], 1);
      again.places = run_of(aborted.places[kept], 1);
    }
    const Call& put = post(peer, again);
    director_.pause(draw_gap());
    if (director_.await(put).has_succeeded() && aborted.has_failed()) ++tally_["a put over an aborted one"];
    look_later(put.blocks);
  }

  /// The peer tells the owner, in one of the ways that the manual allows, that its aborted put's blocks are free.
  void abort_and_hand_over(NodeIndex peer) {
    const Call& aborted = abort_put(peer);
    Order word{.verb = Verb::flush};
    if (!rng_.one_in(4)) {
      const Verb verb = rng_.pick({Verb::put, Verb::read, Verb::notify});
      word = verb == Verb::notify ? draw_note() : draw_move(verb, draw_key());
      if (word.signal == SignalKind::none) word.signal = SignalKind::note;
    }
    const Call& told = post(peer, word);
    director_.pause(draw_gap());
    if (director_.await(told).has_failed()) return;
    if (told.signal != SignalKind::none) director_.await_signal(told);
    reuse(aborted.blocks);
    look_later(aborted.blocks);
  }

  /// Stops the peer sooner or later in one put after another, until the owner finds that only a part has landed.
  const Call& stop_in_mid_put(NodeIndex peer, const Call& key) {
    for (int tries_left = 5;; --tries_left) {
      Order order = draw_move(Verb::put, key, most_blocks_in_move);
      order.timeout = {};
      order.stop_after = 1ns + time_to_mid_put_;
      const Call& put = post(peer, order);
      director_.await_stop(peer);
      const Call& glance = director_.await_alone(director_.order(owner, {.verb = Verb::look, .blocks = put.blocks}));
      Stamps seen;
      for (const Stamps& in_block : glance.seen) seen |= in_block;
      const bool is_half_way = seen[put.number] && seen.count() > 1;
      if (is_half_way) ++tally_["a peer stopped in mid-put"];
      if (is_half_way || tries_left == 0) return put;
      const Duration step = rng_.up_to(time_to_mid_put_ / 2);
      time_to_mid_put_ = seen[put.number] ? time_to_mid_put_ - step : std::min(time_to_mid_put_ + 2 * step, 4 * pace_);
      director_.await(put);
    }
  }

  const Call& stop_in_read(NodeIndex peer, const Call& key) {
    Order order = draw_move(Verb::read, key, most_blocks_in_move);
    order.stop_after = 1ns + rng_.up_to(2 * time_to_mid_put_);
    const Call& call = post(peer, order);
    director_.await_stop(peer);
    return call;
  }

  /// A peer stops, or dies, in the middle of a move. The owner takes the blocks back without it.
  void stop_in_mid_move(NodeIndex peer) {
    if (!rng_.one_in(4)) grant(peer);
    const Call& key = *keys_.back();
    const Call& call = rng_.one_in(3) ? stop_in_read(peer, key) : stop_in_mid_put(peer, key);
    if (rng_.one_in(8)) cut(peer);
    if (rng_.one_in(8)) kill(peer);
    withdraw(key, peer);
    if (rng_.one_in(3) || call.is_orphan) return;
    director_.await(call);
    look_later(call.blocks);
  }

  // Faults.

  void stop_owner(NodeIndex /*peer*/) {
    if (!director_.is_stopped(owner)) director_.order(owner, {.verb = Verb::idle, .stop_after = draw_delay()});
  }
  void resume_owner(NodeIndex /*peer*/) { director_.resume(owner); }

  void start_peer(NodeIndex peer) {
    director_.start({peer, block_size_, pick(scale_.peer_memory)});
    reconnect(peer);
  }
  void reconnect(NodeIndex peer) {
    const Leaving leaving = rng_.pick({Leaving::close, Leaving::cut, Leaving::drop});
    if (!open_calls(peer).empty()) ++tally_["a reconnect under a move"];
    director_.await(director_.order(peer, {.verb = Verb::connect, .leaving = leaving}));
  }
  void cut(NodeIndex /*peer*/) { director_.await_alone(director_.order(owner, {.verb = Verb::cut})); }
  void kill(NodeIndex peer) {
    director_.kill(peer);
    start_peer(peer);
  }

  // The end.

  void await_all() {
    for (const Call& call : model_.calls()) {
      if (call.is_open()) director_.await(call);
    }
  }

  void come_to_rest() {
    director_.resume_all();
    for (NodeIndex peer = 1; peer < nodes_; ++peer) flush(peer);
    await_all();
    for (const Call& call : model_.calls()) {
      if (call.is_signal_due()) director_.await_signal(call);
    }
    while (director_.pause(4 * pace_)) continue;
    look_later(run_of(0, pool_blocks));
  }

  void kill_owner() {
    for (NodeIndex peer = 1; peer < nodes_; ++peer) rng_.one_in(2) ? put(peer) : read(peer);
    director_.pause(draw_gap());
    director_.kill(owner);
    await_all();
  }

  Director director_;
  const Model& model_;
  const Scale& scale_;
  test::Rng& rng_;
  Tally& tally_;
  const NodeIndex nodes_;
  const std::size_t block_size_;
  const Duration pace_;
  Duration time_to_mid_put_ = pace_ / 4;
  const Call* counters_ = nullptr;
  const Call* pool_ = nullptr;
  std::vector<const Call*> keys_;  // Of this pool and the last.
};

}  // namespace

void check_memory(Stage& stage, const Scale& scale, test::Rng& rng, Tally& tally) {
  Program{stage, scale, rng, tally}.run();
}

}  // namespace weft::checker
