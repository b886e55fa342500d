// Deciding which losses end a wait.
#include "actors/worker/loss_reporter.hpp"

namespace weft::detail {

void LossReporter::expect_peer(Expectation& expectation) noexcept {
  expectations_.push_back(expectation);
  hold_back_untold();
}

void LossReporter::add_listener(Expectation& listener) noexcept {
  listeners_.push_back(listener);
  hold_back_untold();
  messages_.executor.loop().defer(review_);
}

void LossReporter::withdraw(Expectation& expectation) noexcept {
  if (!expectation.is_linked()) return;
  expectation.unlink();
  // By the end of the turn it may have brought its peer, or a continuation may have tried again.
  if (!messages_.stop_cause()) messages_.executor.loop().defer(review_);
}

void LossReporter::on_new_peer() noexcept {
  ++peers_;
  hold_back_untold();
  for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
    if (code_of(held_back_[kind]) == Errc::peer_lost) unheard_[kind] = held_back_[kind];
  }
  held_back_ = {};
}

void LossReporter::on_peer_ended(const std::string& name, Ending ending, const Error& cause) {
  --peers_;
  if (policy_ == OnPeerLoss::keep_waiting || messages_.stop_cause()) return;
  if (ending == Ending::lost) {
    const Error loss = make_error(Errc::peer_lost, "connection to ", name, ": ", cause.message());
    if (policy_ == OnPeerLoss::fail_always) return tell(loss);
    unheard_.fill(make_error(Errc::peer_lost, "no peer is left: ", loss.message()));
  }
  if (peers_ != 0) return;
  held_back_ = std::exchange(unheard_, {});
  for (Error& why : held_back_) {
    if (!why || has_peer_down_handler) why = why_none_is_left(name, ending, cause);
  }
  review();
}

Error LossReporter::why_none_is_left(const std::string& name, Ending ending, const Error& cause) const {
  if (ending == Ending::closed_by_peer && !has_peer_down_handler)
    return make_error(Errc::closed, "no peer is left: connection to ", name, ": ", cause.message());
  if (ending != Ending::dropped) return {};
  return make_error(Errc::closed, "no peer is left: the endpoint to ", name,
                    " was dropped, which closed its connection. Keep it for as long as you wait for that peer.");
}

void LossReporter::hold_back_untold() noexcept {
  for (const Kind kind : kinds) {
    if (Error& why = untold(kind).of_last_peer) held_back(kind) = std::exchange(why, {});
  }
}

void LossReporter::review() {
  for (const Kind kind : kinds) {
    if (!held_back(kind) || !expectations_.empty() || messages_.stop_cause()) continue;
    if (code_of(held_back(kind)) == Errc::closed && !listeners_.empty()) continue;
    const Error why = std::exchange(held_back(kind), {});
    if (!try_fail_waits(kind, why)) untold(kind).of_last_peer = why;
  }
}

void LossReporter::tell(const Error& loss) {
  if (messages_.stop_cause()) return;
  for (const Kind kind : kinds) {
    if (!try_fail_waits(kind, loss)) untold(kind).add(loss);
  }
}

bool LossReporter::try_fail_waits(Kind kind, const Error& loss) {
  if (kind == Kind::counter) {
    if (counter_waits_.empty()) return false;
    while (CloseWaiter* waiter = pop_front(counter_waits_)) waiter->on_gone(loss);
    return true;
  }
  MatchQueue& waits = (kind == Kind::note ? messages_.notes : messages_.tags).from_any;
  if (!waits.has_receives()) return false;
  waits.give_up(loss);
  return true;
}

UntoldLosses& LossReporter::untold(Kind kind) noexcept {
  if (kind == Kind::counter) return untold_to_counters_;
  return (kind == Kind::note ? messages_.notes : messages_.tags).untold;
}

void LossReporter::add_counter_wait(CloseWaiter& waiter) {
  untold_to_counters_.empty() ? counter_waits_.push_back(waiter) : waiter.on_gone(untold_to_counters_.take());
}

}  // namespace weft::detail
