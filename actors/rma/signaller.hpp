// Raises the signal of one put or read: an atomic addition to a peer's counter, or a note, which is a short message.
//
// A counter goes unraised -> sent -> done. A note may also wait in the send queue (`queued`) or in the lane
// (`departing`). Either may first go `early`, beside its data, and is then done or, if declined, unraised again.
#pragma once

#include <weft/signal.hpp>

#include "actors/rma/rma_initiator.hpp"

namespace weft::detail {

/// Empty if the signal is good. Otherwise the message begins with what is at fault: "the signal's counter ...".
[[gnu::noinline]] Error check_signal(const Signal& signal, const ContextId& peer);

class Signaller final : SendQueue::Entry, PendingRequest, Immovable {
 public:
  /// `signal` has been checked. `on_done` is not called from inside `raise`.
  Signaller(RmaInitiator& rma, const Signal& signal, bool must_arrive, Callback on_done) noexcept
      : rma_(rma),
        signal_(signal),
        on_done_(on_done),
        state_(Internals::is_set(signal) ? State::unraised : State::done),
        must_arrive_(must_arrive) {}

  /// `after_put` is 0 if the data has landed. Otherwise it names a put whose bytes were just sent in frames: the
  /// addition follows them, and the peer skips it if it refused that put.
  void raise(std::uint64_t after_put = 0);
  /// Sends the signal behind a put whose bytes are all in the lane, if there is room for it at the peer.
  void try_raise_early(std::uint32_t tally, std::uint64_t chunk_bytes, bool is_all_chunks);
  /// Sends the end of a put that went all in chunks, none of them twice. The peer is then sure to raise its early note,
  /// so that has left like any other, and needs no answer. False has changed nothing.
  bool try_leave_with(const TallyEnd& end);
  /// Takes back a signal that has not been sent. It stops waiting, except for the answer to a counter or an early
  /// signal while that can come.
  void stop();

  [[nodiscard]] bool is_unraised() const noexcept { return state_ == State::unraised; }
  [[nodiscard]] bool is_done() const noexcept { return state_ == State::done; }
  [[nodiscard]] bool is_early() const noexcept { return state_ == State::early; }
  /// If so, all of its put has landed.
  [[nodiscard]] bool was_raised_early() const noexcept { return was_raised_early_; }
  [[nodiscard]] bool is_counter() const noexcept { return counter() != nullptr; }
  [[nodiscard]] bool is_note() const noexcept { return Internals::is_note(signal_); }
  [[nodiscard]] bool must_arrive() const noexcept { return must_arrive_; }
  /// Whether the signal has been sent, and so cannot be taken back, but is not done yet.
  [[nodiscard]] bool is_under_way() const noexcept {
    return state_ == State::departing || state_ == State::sent || is_early();
  }
  /// Why the peer refused a counter, once the signal is done.
  [[nodiscard]] Error failure() const;

 private:
  /// `raising` lasts only while `raise` runs, and keeps a note that leaves at once from calling `on_done`.
  enum class State : std::uint8_t { unraised, early, raising, queued, departing, sent, done };

  [[nodiscard]] const RemoteState* counter() const noexcept {
    return RemoteState::of(Internals::counter(signal_).detail_region());
  }
  [[nodiscard]] Atomic addition(std::uint64_t after_put) const noexcept;
  [[nodiscard]] std::size_t early_size() const noexcept;
  void end_early(State next) noexcept;
  bool try_send() override;
  void on_departed() override;
  void on_answer(const Answer& answer) override;
  void forget_request() noexcept;

  RmaInitiator& rma_;
  Signal signal_;
  Callback on_done_;
  State state_;
  bool must_arrive_;
  bool is_stopped_ = false;
  bool was_raised_early_ = false;
  Refusal refusal_ = Refusal::none;
  std::uint64_t id_ = 0;
};

}  // namespace weft::detail
