// Tells the waits that name no peer when a peer is lost or the last one has gone, as `OnPeerLoss` says.
#pragma once

#include <weft/worker.hpp>

#include <array>

#include "actors/message/message_dispatcher.hpp"

namespace weft::detail {

class LossReporter : Immovable {
 public:
  /// An accept, a connect or a listener, which may bring a new peer. It counts until it is withdrawn.
  struct Expectation : Link<Expectation> {};
  enum class Ending : std::uint8_t { lost, closed_by_peer, dropped, closed_here };

  LossReporter(OnPeerLoss policy, MessageDispatcher& messages) noexcept : policy_(policy), messages_(messages) {}

  /// For an accept or a connect. The waits go on while there is one.
  void expect_peer(Expectation& expectation) noexcept;
  /// A listener keeps the waits going after a close, but not after a loss.
  void add_listener(Expectation& listener) noexcept;
  void withdraw(Expectation& expectation) noexcept;
  /// A client that comes is no stand-in for a peer that was lost, so that is told when none is left again.
  void on_new_peer() noexcept;
  /// A peer that the program has dialled is.
  void on_dialled() noexcept { unheard_ = {}; }
  /// `cause` is what the peer's operations fail with.
  void on_peer_ended(const std::string& name, Ending ending, const Error& cause);
  /// Fails the present waits of each kind, or else its next one, whatever the policy and whoever connects meanwhile.
  void tell(const Error& loss);

  /// Has `waiter` told of the next loss. That may be at once.
  void add_counter_wait(CloseWaiter& waiter);

  bool has_peer_down_handler = false;

 private:
  enum class Kind : std::uint8_t { receive, note, counter };
  static constexpr std::array kinds{Kind::receive, Kind::note, Kind::counter};

  [[nodiscard]] UntoldLosses& untold(Kind kind) noexcept;
  [[nodiscard]] Error& held_back(Kind kind) noexcept { return held_back_[static_cast<std::size_t>(kind)]; }
  /// False if none of that kind is waiting.
  bool try_fail_waits(Kind kind, const Error& loss);
  /// What to tell the waits that know of each loss, now that the last peer has ended. It may be nothing.
  [[nodiscard]] Error why_none_is_left(const std::string& name, Ending ending, const Error& cause) const;
  void hold_back_untold() noexcept;
  /// Tells what was held back, unless a peer may still come.
  void review();

  OnPeerLoss policy_;
  MessageDispatcher& messages_;
  std::size_t peers_ = 0;
  std::array<Error, kinds.size()> unheard_;    // The latest loss, for each kind of wait, while a peer is left.
  std::array<Error, kinds.size()> held_back_;  // Why no peer is left, for each kind of wait that has yet to hear it.
  List<Expectation> expectations_;
  List<Expectation> listeners_;
  List<CloseWaiter> counter_waits_;
  UntoldLosses untold_to_counters_;
  Deferred review_{Callback::to<&LossReporter::review>(this)};
};

}  // namespace weft::detail
