// Each byte of a block holds a write that no other is known to have overwritten. All else here finds out which writes
// are whole, which can land no more, and so which came before which.
#include "checker/model.hpp"

#include "checker/words.hpp"

#include <algorithm>

namespace weft::checker {
namespace {

template <class... Parts>
void insist(bool holds, const Parts&... parts) {
  if (!holds) throw Violation{in_words(parts...)};
}

}  // namespace

const Call& Model::on_order(NodeIndex node, const Order& order) {
  const auto number = static_cast<Number>(calls_.size());
  if (number == poison) throw std::length_error{"the program has run out of numbers"};
  Call& call = calls_.emplace_back(order);
  call.number = number;
  call.node = node;
  call.issued = ++now_;
  if (order.verb == Verb::connect) {
    Call& old = calls_[std::exchange(connections_.at(node), number)];
    if (order.leaving == Leaving::cut && old.verb == Verb::connect) old.is_ending = true;
  }
  call.connection = connections_.at(node);
  if (order.verb == Verb::cut) break_connections();
  if (order.verb == Verb::cancel && calls_[order.subject].cancelled_by == 0)
    calls_[order.subject].cancelled_by = number;
  if ((order.verb == Verb::revoke || order.verb == Verb::renew) && order.subject != 0)
    calls_[order.subject].is_ending = true;
  // A put through a key that has been withdrawn writes nothing.
  if (order.verb == Verb::write || order.verb == Verb::renew ||
      (order.verb == Verb::put && withdrawal_of(call) > now_)) {
    for (const std::size_t block : order.blocks) writes_.at(block).push_back(&call);
  }
  return call;
}

void Model::break_connections() {
  for (Call& call : calls_) call.is_ending |= call.verb == Verb::connect;
}

/// What a dead peer has put may still land: only the end of its key settles that.
void Model::on_killed(NodeIndex node) {
  for (Call& call : calls_) call.is_orphan |= call.node == node && !call.has_ended();
  if (node == owner) break_connections();
}

void Model::on_report(const Report& report) {
  ++now_;
  insist(report.kind != Report::Kind::broke, "a connection broke: ", message_of(report));
  insist(report.number != 0 && report.number < calls_.size(), "a signal came that nobody sent");
  Call& call = calls_[report.number];
  insist(report.kind != Report::Kind::spoiled, call, " had its buffer written after its future had ended");
  report.kind == Report::Kind::ended ? on_ended(call, report) : on_signal(call, report);
  if (call.node != owner) relate_to_others(call);
}

void Model::on_ended(Call& call, const Report& report) {
  call.ended = now_;
  call.ended_after = report.last_order;
  call.failure = report.failure;
  call.seen = report.seen;
  call.is_outcome_unknown = report.is_outcome_unknown;
  if (!report.key_bytes.empty()) call.key_bytes = report.key_bytes;
  insist(!call.has_failed() || has_cause_to_fail(call), call, " has no reason to fail: ", message_of(report));
  insist(call.has_failed() || withdrawal_of(call) > call.issued, call, " succeeded through a key that was withdrawn");
  check_signal_against_outcome(call);
  if (call.is_outcome_unknown) ++tally_["a signal in doubt"];
  if (call.is_move() && (call.failure == Errc::revoked || call.failure == Errc::stale_key)) ++tally_["a key refused"];

  if (call.verb == Verb::revoke || (call.verb == Verb::renew && call.subject != 0))
    calls_[call.subject].withdrawn = std::min(calls_[call.subject].withdrawn, now_);
  if (call.verb == Verb::renew) call.issued = ++now_;  // It wrote after the release.
  if (call.verb == Verb::renew || call.verb == Verb::write || (call.has_succeeded() && call.must_be_visible))
    note_whole(call);
  if (call.verb == Verb::look) check_seen(call, report, not_yet);
  // A read that fails because its region is gone may have met whatever took the region's place.
  if (call.verb == Verb::read && (call.has_succeeded() || !pool_of(calls_[call.key]).is_ending))
    check_seen(call, report, std::min(withdrawal_of(call), call.signalled));
}

void Model::on_signal(Call& move, const Report& report) {
  insist(move.signal != SignalKind::none && move.signalled == not_yet, move, " raised a signal too many");
  insist(withdrawal_of(move) > move.issued, move, " raised its signal through a key that was withdrawn");
  move.signalled = now_;
  check_signal_against_outcome(move);
  note_whole(move);
  if (move.verb == Verb::put) check_seen(move, report, not_yet);
}

void Model::note_whole(Call& write) const {
  write.whole = std::min(write.whole, now_);
  write.settled = std::min(write.settled, now_);
}

void Model::relate_to_others(Call& call) {
  for (Call& other : calls_) {
    if (other.connection != call.connection || &other == &call) continue;
    other.number < call.number ? relate(other, call) : relate(call, other);
  }
}

/// What one call on an endpoint tells of an earlier one.
void Model::relate(Call& earlier, const Call& later) {
  if (!earlier.is_move() && earlier.verb != Verb::notify) return;
  const bool is_flushed = later.verb == Verb::flush && later.has_succeeded();
  const bool is_signalled = later.signalled != not_yet;
  earlier.is_flushed |= is_flushed;

  const bool speaks_for_earlier = is_signalled && (later.signal == SignalKind::counter || later.is_bare_note());
  if (earlier.has_succeeded() && (is_flushed || speaks_for_earlier)) note_whole(earlier);

  const bool follows_abort = earlier.has_failed() && earlier.ended < later.issued && later.whole != not_yet;
  if ((is_flushed || follows_abort) && earlier.settled == not_yet) {
    earlier.settled = now_;
    if (earlier.has_failed() && earlier.verb == Verb::put) ++tally_["an aborted put answered for"];
  }

  // One with a signal may have failed for that alone.
  if (is_signalled && later.is_bare_note() && earlier.has_failed() && earlier.signal == SignalKind::none)
    insist(was_failure_known(earlier, later), later, " came, though ", earlier,
           " had failed without the sender knowing");
}

// Outcomes.

bool Model::has_cause_to_fail(const Call& call) const {
  const auto may_fall_short = [&](const Call& earlier) {
    return earlier.is_move() && earlier.connection == call.connection && earlier.number < call.number &&
           (earlier.may_be_stopped() || is_ending(calls_[earlier.key]));
  };
  if (call.is_bare_note() && std::ranges::any_of(calls_, may_fall_short)) return true;
  switch (call.failure) {
    case Errc::cancelled:
      return call.cancelled_by != 0;
    case Errc::timed_out:
      return call.timeout != Duration{};
    case Errc::outcome_unknown:
      return call.may_be_stopped() && call.signal == SignalKind::note &&
             (call.must_be_visible || call.verb == Verb::put);
    case Errc::revoked:
      return calls_[call.key].verb == Verb::grant && is_ending(calls_[call.key]);
    case Errc::stale_key:
      return pool_of(calls_[call.key]).is_ending;
    case Errc::closed:
    case Errc::peer_lost:
      return calls_[call.connection].is_ending;
    default:
      return false;
  }
}

bool Model::was_failure_known(const Call& earlier, const Call& note) const {
  if (earlier.cancelled_by != 0 && earlier.cancelled_by < note.number) return true;
  // The error of a flush, or of another bare note, tells of all that went before it.
  return std::ranges::any_of(calls_, [&](const Call& call) {
    const bool tells_of_others = call.verb == Verb::flush || call.is_bare_note();
    const bool is_about_it =
        &call == &earlier || (tells_of_others && call.connection == note.connection && call.number > earlier.number);
    return is_about_it && call.has_failed() && call.ended_after < note.number;
  });
}

void Model::check_signal_against_outcome(const Call& move) const {
  if (move.signalled == not_yet || !move.has_failed()) return;
  insist(move.is_outcome_unknown, move, " failed, and its signal took effect");
  insist(move.signal != SignalKind::note || (move.failure != Errc::cancelled && move.failure != Errc::timed_out), move,
         " was stopped, and delivered its note");
}

// Bytes.

Time Model::withdrawal_of(const Call& move) const {
  const Call& key = calls_[move.key];
  return std::min(key.withdrawn, pool_of(key).withdrawn);
}

bool Model::lands_before(const Call& first, const Call& second) const {
  const bool is_on_one_endpoint = first.node != owner && first.connection == second.connection;
  return std::min(first.settled, withdrawal_of(first)) < second.issued ||
         (is_on_one_endpoint && first.ended < second.issued);
}

/// The blocks were looked at after `witness` was issued, and before `horizon`. If it is a put, all of it had landed.
void Model::check_seen(const Call& witness, const Report& report, Time horizon) {
  for (const std::size_t block : witness.blocks) {
    Stamps unexplained = report.seen.at(block);
    if (unexplained.count() > 1) ++tally_["a block seen half written"];
    // The owner wipes what it may have pulled from a put's source after the put had ended.
    const auto may_be_wiped = [&](const Call* write) {
      return write->verb == Verb::put && !write->has_succeeded() &&
             (write->may_be_stopped() || is_ending(calls_[write->key]) || calls_[write->connection].is_ending);
    };
    if (std::ranges::any_of(writes_.at(block), may_be_wiped)) unexplained.reset(wiped);
    for (const Call* write : writes_.at(block)) {
      if (!unexplained[write->number]) continue;
      unexplained.reset(write->number);
      insist(write->issued < horizon, witness, " found ", *write, " in block ", block,
             ", which came after its signal or the end of its key");
      for (const Call* other : writes_.at(block)) {
        const bool had_landed = other->whole < witness.issued || other == &witness;
        insist(!had_landed || !lands_before(*write, *other), witness, " found ", *write, " in block ", block,
               ", where ", *other, " must have replaced it");
      }
    }
    insist(!unexplained[poison] || unexplained.count() > 1, witness, " found in block ", block,
           " what a put had read from its source after its future had ended");
    insist(unexplained.none(), witness, " found bytes in block ", block,
           " that nobody may have put there: ", unexplained);
  }
}

}  // namespace weft::checker
