// Raises the signal of one put or read.
#pragma once

#include <weft/signal.hpp>

#include "actors/message/send_queue.hpp"
#include "actors/transfer/transfer.hpp"

namespace weft::detail {

/// Empty if the signal is good. The message begins with the culprit.
[[gnu::noinline]] Error check_signal(const Signal& signal, const ContextId& peer);

class Signaller final : SendQueue::Entry, PendingRequest, Immovable {
 public:
  /// `signal` has been checked. `on_done` is not called from inside `raise`.
  Signaller(Peer& peer, const Signal& signal, bool must_arrive, Callback on_done) noexcept;

  /// `after_put` is the id of a packed put whose last frame has just been sent, or 0 if the data is known to be there.
  void raise(std::uint64_t after_put = 0);
  /// Takes it back if it has not been sent. Stops waiting, except for a counter's answer while that can come.
  void stop();

  [[nodiscard]] bool is_unraised() const noexcept { return phase_ == Phase::unraised; }
  [[nodiscard]] bool is_done() const noexcept { return phase_ == Phase::done; }
  [[nodiscard]] bool is_counter() const noexcept { return bool{key_}; }
  [[nodiscard]] bool is_note() const noexcept { return is_note_; }
  [[nodiscard]] bool must_arrive() const noexcept { return must_arrive_; }
  /// It can no longer be taken back, and is not done yet.
  [[nodiscard]] bool is_under_way() const noexcept { return phase_ == Phase::departing || phase_ == Phase::sent; }
  /// Once it is done.
  [[nodiscard]] Error failure() const;

 private:
  enum class Phase : std::uint8_t { unraised, raising, queued, departing, sent, done };

  bool try_send() override;
  void on_departed() override;
  void on_answer(const Answer& answer) override;
  void forget_request() noexcept;

  Peer& peer_;
  Callback on_done_;
  Phase phase_;
  bool must_arrive_;
  bool is_note_;
  bool is_grant_ = false;
  Refusal refusal_ = Refusal::none;
  Handle key_;
  std::uint64_t offset_ = 0;
  std::uint64_t number_;
  std::uint64_t id_ = 0;
  NoteBytes note_;
};

}  // namespace weft::detail
