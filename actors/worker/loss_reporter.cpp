// Deciding which losses end a wait.
#include "actors/worker/loss_reporter.hpp"

namespace weft::detail {

void LossReporter::on_peer_ended(const std::string& name, const Error& cause) {
  --peers_;
  if (code_of(cause) != Errc::closed) {
    latest_loss_ = make_error(Errc::peer_lost, "connection to ", name, ": ", cause.message());
    if (policy_ == OnPeerLoss::fail_always) tell(latest_loss_);
  }
  if (policy_ != OnPeerLoss::fail_if_last || peers_ != 0) return;
  const Error loss = std::exchange(latest_loss_, {});
  if (loss && expectations_.empty() && !has_peer_down_handler)
    tell(make_error(Errc::peer_lost, "no peer is left: ", loss.message()));
}

void LossReporter::tell(const Error& loss) {
  if (messages_.stop_cause()) return;
  messages_.tags.tell(loss);
  messages_.notes.tell(loss);
  if (counter_waits_.empty()) untold_to_counters_.add(loss);
  while (CloseWaiter* waiter = pop_front(counter_waits_)) waiter->on_gone(loss);
}

void LossReporter::add_counter_wait(CloseWaiter& waiter) {
  untold_to_counters_.empty() ? counter_waits_.push_back(waiter) : waiter.on_gone(untold_to_counters_.take());
}

void LossReporter::forget_loss_of_last() noexcept {
  if (policy_ == OnPeerLoss::fail_always) return;
  for (UntoldLosses* untold : {&messages_.tags.untold, &messages_.notes.untold, &untold_to_counters_}) untold->clear();
}

}  // namespace weft::detail
