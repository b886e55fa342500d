// The rules for puts, reads, signals, atomics, flushes and grants.
#include "simulation/memory_model.hpp"

#include <set>

namespace weft::simulation {
namespace {

bool precedes_on_endpoint(const Call& earlier, const Call& later) {
  return earlier.node == later.node && earlier.peer == later.peer && earlier.number < later.number;
}

bool was_cancelled_before(const Call& earlier, const Call& later) {
  return earlier.stop == Errc::cancelled && earlier.stopped_after < later.number;
}

}  // namespace

void MemoryModel::add_words(NodeIndex node, Arena& arena) {
  sums_[node] = arena.destination(0, 8);
  swapped_[node] = arena.destination(0, 8);
}

const ArenaRange& MemoryModel::word_of(const AtomicCall& change) const {
  return (change.kind == AtomicCall::Kind::add ? sums_ : swapped_)[change.peer];
}

RmaCall& MemoryModel::add_move(NodeIndex node, NodeIndex peer) {
  RmaCall& move = moves_.emplace_back();
  history_.begin(move, node, peer);
  awaited_counters_.push_back(&move);
  return move;
}

AtomicCall* MemoryModel::add_word_change(NodeIndex node, NodeIndex peer, AtomicCall::Kind kind) {
  if (changes_.size() == most_word_changes) return nullptr;
  const std::uint64_t operand = std::uint64_t{1} << (2 * changes_.size());
  AtomicCall& change = changes_.emplace_back();
  history_.begin(change, node, peer);
  change.kind = kind;
  change.operand = operand;
  change.expected = swapped_[peer].word();
  return &change;
}

Call& MemoryModel::add_flush(NodeIndex node, NodeIndex peer) {
  history_.begin(flushes_.emplace_back(), node, peer);
  return flushes_.back();
}

// Bytes.

bool MemoryModel::is_whole(const RmaCall& move) {
  return std::ranges::all_of(move.elements, [](const RmaElement& element) {
    return element.is_sealed ? element.was_whole : element.destination.holds(element.pattern);
  });
}

void MemoryModel::seal(const RmaCall& move, RmaElement& element) const {
  if (std::exchange(element.is_sealed, true)) return;
  simulator_.require(element.destination.holds_part_of(element.pattern), "#", move.number, " has moved wrong bytes");
  element.was_whole = element.destination.holds(element.pattern);
  element.destination.reuse();
  element.source.reuse();
}

void MemoryModel::seal(RmaCall& move) const {
  for (RmaElement& element : move.elements) seal(move, element);
}

void MemoryModel::on_moved(RmaCall& move) {
  const bool is_unconfirmed =
      move.has_failed_with(Errc::outcome_unknown) && move.stop && move.is_put && move.signal == RmaCall::Signal::note;
  const bool is_refused = move.failure.message().find("an earlier transfer failed") != std::string::npos;
  if (is_refused) {
    simulator_.require(is_refused_with_reason(move), "the note of #", move.number, " was held back for no reason");
    simulator_.reach("a bare note refused");
  }
  history_.require_explained(move,
                             (move.has_failed_with(Errc::revoked) && move.is_revoked) || is_unconfirmed || is_refused);
  if (move.failure.is_outcome_unknown()) simulator_.reach("a signal in doubt");
  check_outcome_against_signal(move);
  if (move.is_put) ended_puts_.push_back(&move);
  if (move.has_failed_with(Errc::revoked)) simulator_.reach("revoked");
  if (move.was_stopped()) simulator_.reach("a transfer cancelled");
  const bool has_arrived = !move.failure && (!move.is_put || move.must_be_visible);
  if (has_arrived) simulator_.require(is_whole(move), "#", move.number, " completed before its data was there");
  if (!move.failure && move.must_be_visible && move.signal != RmaCall::Signal::none)
    simulator_.require(move.is_signalled, "#", move.number, " completed before its signal was there");
  // The local side is the caller's again, whatever the outcome.
  if (has_arrived || !move.is_put) return seal(move);
  for (const RmaElement& element : move.elements) element.source.reuse();
}

bool MemoryModel::has_begun_to_land(const RmaCall& move) {
  if (!move.is_put) return move.is_bare_note() && move.is_signalled;
  return move.is_signalled || std::ranges::any_of(move.elements, [](const RmaElement& element) {
           return element.is_sealed ? element.was_whole && element.destination.size != 0
                                    : !element.destination.is_blank();
         });
}

void MemoryModel::look_at_later_puts() {
  std::erase_if(ended_puts_, [&](RmaCall* ended) {
    const bool is_followed = std::ranges::any_of(moves_, [&](const RmaCall& later) {
      const bool is_issued_later = later.posted > ended->ended || was_cancelled_before(*ended, later);
      return precedes_on_endpoint(*ended, later) && is_issued_later && has_begun_to_land(later);
    });
    if (!is_followed) return false;
    if (ended->failure) simulator_.reach("a put after one that failed");
    seal(*ended);
    return true;
  });
}

void MemoryModel::on_revoked(RmaCall& move) {
  move.is_revoked = true;
  for (RmaElement& element : move.elements) {
    if (!element.is_granted || element.is_sealed) continue;
    if (!element.destination.is_blank() && !is_whole(move)) simulator_.reach("revoked half-way");
    // The granted side is its owner's again. What was read before may still be on its way.
    move.is_put ? seal(move, element) : element.source.reuse();
  }
}

void MemoryModel::on_flushed(const Call& flush) {
  const bool may_report = std::ranges::any_of(moves_, [&](const RmaCall& move) {
    return precedes_on_endpoint(move, flush) && move.is_dropped && move.is_revoked;
  });
  const bool is_report = flush.has_failed_with(Errc::revoked);
  history_.require_explained(flush, is_report && may_report);
  if (flush.failure && !is_report) return;
  simulator_.reach(is_report ? Milestone{"a flush reported a dropped put"} : "a flush");

  for (RmaCall& move : moves_) {
    if (!precedes_on_endpoint(move, flush)) continue;
    // The first flush after a dropped put answers for it.
    const bool is_vouched_for = move.is_dropped && !move.has_ended() && !is_report;
    simulator_.require(move.has_ended() || move.is_dropped, "flush #", flush.number, " did not wait for #",
                       move.number);
    if (move.is_dropped && !move.has_ended()) {
      move.ended = simulator_.step();
      move.failure = flush.failure;
    }
    if (is_vouched_for || move.has_succeeded()) {
      simulator_.require(is_whole(move) && (move.is_signalled || move.signal == RmaCall::Signal::none), "flush #",
                         flush.number, " completed before all of #", move.number, " was there");
    }
    seal(move);
  }
  for (const AtomicCall& change : changes_) {
    simulator_.require(change.has_ended() || !precedes_on_endpoint(change, flush), "flush #", flush.number,
                       " did not wait for #", change.number);
  }
}

// Signals.

bool MemoryModel::is_known_to(const RmaCall& note, const RmaCall& earlier) const {
  if (was_cancelled_before(earlier, note)) return true;
  if (!earlier.is_dropped && earlier.ended <= note.posted) return true;
  // The error of a flush, or of another bare note, tells of all that went before it.
  const auto has_told = [&](const Call& call) {
    return precedes_on_endpoint(earlier, call) && call.failure && call.ended <= note.posted;
  };
  return std::ranges::any_of(flushes_, has_told) ||
         std::ranges::any_of(moves_, [&](const RmaCall& other) { return other.is_bare_note() && has_told(other); });
}

bool MemoryModel::is_refused_with_reason(const RmaCall& note) const {
  return note.is_bare_note() && std::ranges::any_of(moves_, [&](const RmaCall& earlier) {
           const bool was_seen = !earlier.is_dropped && earlier.ended < note.posted;
           return precedes_on_endpoint(earlier, note) && may_fall_short(earlier) && !was_seen;
         });
}

void MemoryModel::check_outcome_against_signal(const RmaCall& move) const {
  if (!move.is_signalled || !move.failure || move.is_dropped) return;
  simulator_.require(move.failure.is_outcome_unknown(), "the signal of #", move.number,
                     " took effect, though it failed");
  simulator_.require(move.signal != RmaCall::Signal::note || !move.was_stopped(), "#", move.number,
                     " was stopped, and delivered its note");
}

void MemoryModel::on_signal(RmaCall& move) {
  simulator_.trace("  the signal of #", move.number, " takes effect");
  simulator_.require(!std::exchange(move.is_signalled, true), "the signal of #", move.number, " took effect twice");
  simulator_.require(is_whole(move), "the signal of #", move.number, " came before its data");
  check_outcome_against_signal(move);
  for (const RmaCall& other : moves_) {
    if (!precedes_on_endpoint(other, move)) continue;
    if (move.signal == RmaCall::Signal::note && !move.is_bare_note()) {
      if (!may_fall_short(other) && !is_whole(other)) simulator_.reach("a note ahead of other data");
      continue;
    }
    if (may_fall_short(other) && (!move.is_bare_note() || is_known_to(move, other))) continue;
    if (other.ended > move.posted) simulator_.reach("a signal behind other data");
    simulator_.require(is_whole(other), "the signal of #", move.number, " came before the data of #", other.number);
  }
  seal(move);
}

void MemoryModel::look_at_counters() {
  std::erase_if(awaited_counters_, [&](RmaCall* move) {
    if (move->signal != RmaCall::Signal::counter) return true;
    if (move->counter.word() == 0) return false;
    simulator_.reach("a counter signal");
    on_signal(*move);
    return true;
  });
}

void MemoryModel::on_note_arrival(NodeIndex sender, NodeIndex receiver, std::uint64_t id) {
  const auto move = std::ranges::find(moves_, id, &RmaCall::number);
  simulator_.require(
      move != moves_.end() && move->signal == RmaCall::Signal::note && move->node == sender && move->peer == receiver,
      "a note came that nobody sent");
  on_signal(*move);
  notes_[receiver].push_back(&*move);
  ++history_.sides[receiver][sender].held;
}

void MemoryModel::on_note_taken(NodeIndex node, std::string_view source, std::uint64_t id) {
  std::deque<const RmaCall*>& notes = notes_[node];
  simulator_.require(!notes.empty() && notes.front()->number == id && source == node_names[notes.front()->node],
                     node_names[node], " got the note of #", id, " out of turn");
  simulator_.reach("a note");
  --history_.sides[node][notes.front()->node].held;
  notes.pop_front();
}

std::size_t MemoryModel::count_untaken_notes(NodeIndex node) const {
  std::size_t count = notes_[node].size();
  for (const RmaCall& move : moves_)
    count += move.peer == node && move.signal == RmaCall::Signal::note && !move.is_signalled ? 1 : 0;
  return count;
}

// Atomics.

void MemoryModel::on_word_changed(AtomicCall& change, std::uint64_t before) {
  const bool is_in_doubt = change.has_failed_with(Errc::outcome_unknown);
  if (is_in_doubt) simulator_.reach("an atomic in doubt");
  history_.require_explained(change, is_in_doubt && history_.sides[change.node][change.peer].has_lost_path);
  change.before = before;
}

/// There is an order in which each addition saw just those before it.
void MemoryModel::check_additions(NodeIndex node) const {
  const std::uint64_t sum = sums_[node].word();
  std::uint64_t posted = 0;
  for (const AtomicCall& change : changes_) {
    if (change.peer != node || change.kind != AtomicCall::Kind::add) continue;
    posted |= change.operand;
    if (!change.has_succeeded()) continue;
    const auto is_seen_in = [&](std::uint64_t value) { return ((change.before | change.operand) & ~value) == 0; };
    simulator_.require((change.before & change.operand) == 0 && is_seen_in(sum), "#", change.number,
                       " was not applied");
    for (const AtomicCall& other : changes_) {
      if (&other == &change || !other.has_succeeded() || &word_of(other) != &sums_[node]) continue;
      const bool is_first = is_seen_in(other.before);
      simulator_.require(
          is_first != ((change.before & other.operand) != 0) && (is_first || change.ended >= other.posted), "#",
          change.number, " and #", other.number, " were not atomic");
    }
  }
  simulator_.require((sum & ~posted) == 0, "an addition on ", node_names[node], " was applied twice");
}

/// Each value that was stored has been given back once or is still there, unless a failed swap took it.
void MemoryModel::check_swaps(NodeIndex node) const {
  std::set<std::uint64_t> stored{0};
  std::vector<std::uint64_t> taken{swapped_[node].word()};
  for (const AtomicCall& change : changes_) {
    if (&word_of(change) != &swapped_[node]) continue;
    const bool has_swapped = change.kind == AtomicCall::Kind::swap || change.before == change.expected;
    if (change.failure || has_swapped) stored.insert(change.operand);
    if (!change.failure && has_swapped) taken.push_back(change.before);
  }
  for (const std::uint64_t value : taken)
    simulator_.require(stored.erase(value) == 1, "the swaps on ", node_names[node], " were not atomic");
}

// At rest, and at the end.

void MemoryModel::check_at_rest(bool is_drained) const {
  const auto awaits_credit = [&](const Call& call) { return !is_drained && history_.is_starved(call.node, call.peer); };
  for (const RmaCall& move : moves_) {
    const bool may_wait = move.signal == RmaCall::Signal::note && awaits_credit(move);
    simulator_.require(move.has_ended() || move.is_dropped || may_wait, "#", move.number, " hangs");
    if (!move.has_succeeded() || history_.is_broken(move.node, move.peer)) continue;
    simulator_.require(is_whole(move), "#", move.number, " succeeded, and lost data");
    simulator_.require(move.is_signalled || move.signal == RmaCall::Signal::none, "the signal of #", move.number,
                       " was lost");
  }
  for (NodeIndex node = 0; node < node_count; ++node) {
    simulator_.require(!is_drained || notes_[node].empty() || history_.is_destroyed[node], node_names[node],
                       " cannot take a note that came");
  }
  for (const AtomicCall& change : changes_) simulator_.require(change.has_ended(), "#", change.number, " hangs");
  for (const Call& flush : flushes_)
    simulator_.require(flush.has_ended() || awaits_credit(flush), "#", flush.number, " hangs");
}

void MemoryModel::check_at_end() {
  for (RmaCall& move : moves_) {
    seal(move);
    if (move.signal != RmaCall::Signal::counter) continue;
    simulator_.require(move.counter.word() == (move.is_signalled ? move.number : 0), "the signal of #", move.number,
                       " added a wrong amount");
    move.counter.reuse();
  }
  for (NodeIndex node = 0; node < node_count; ++node) {
    check_additions(node);
    check_swaps(node);
    sums_[node].reuse();
    swapped_[node].reuse();
  }
}

}  // namespace weft::simulation
