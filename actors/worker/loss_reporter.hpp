// Tells the waits that name no peer when a peer is lost, as `OnPeerLoss` says.
#pragma once

#include <weft/worker.hpp>

#include "actors/message/message_dispatcher.hpp"

namespace weft::detail {

class LossReporter : Immovable {
 public:
  /// An accept or a connect, which may bring a new peer. It counts until it unlinks itself.
  struct Expectation : Link<Expectation> {};

  LossReporter(OnPeerLoss policy, MessageDispatcher& messages) noexcept : policy_(policy), messages_(messages) {}

  void expect_peer(Expectation& expectation) noexcept {
    expectations_.push_back(expectation);
    forget_loss_of_last();
  }
  void on_new_peer() noexcept {
    ++peers_;
    latest_loss_ = {};
    forget_loss_of_last();
  }
  /// `cause` is what the peer's operations fail with.
  void on_peer_ended(const std::string& name, const Error& cause);
  /// Fails the present waits of each kind, or else its next one, whatever the policy.
  void tell(const Error& loss);

  /// Has `waiter` told of the next loss. That may be at once.
  void add_counter_wait(CloseWaiter& waiter);

  bool has_peer_down_handler = false;

 private:
  void forget_loss_of_last() noexcept;

  OnPeerLoss policy_;
  MessageDispatcher& messages_;
  std::size_t peers_ = 0;
  Error latest_loss_;  // Since the newest peer came.
  List<Expectation> expectations_;
  List<CloseWaiter> counter_waits_;
  UntoldLosses untold_to_counters_;
};

}  // namespace weft::detail
