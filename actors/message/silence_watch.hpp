// Finds out whether a peer's worker still runs, while a receive from any source waits for its payload. A transfer may
// rightly take long, but the worker answers a question meanwhile.
#pragma once

#include "actors/peer/peer_services.hpp"

namespace weft::detail {

class SilenceWatch final : PendingRequest, Immovable {
 public:
  /// `look` is called from the loop, a while after `look_later`. `on_answered` is called when the peer answers.
  SilenceWatch(PeerServices& peer, Callback look, Callback on_answered) noexcept
      : peer_(peer), on_answered_(on_answered), timer_(look, Timer::Kind::quiet) {}

  void look_later() {
    if (!timer_.is_set()) peer_.loop().set(timer_, pause);
  }
  void on_match() { is_silent() ? peer_.loop().set(timer_, std::chrono::nanoseconds{}) : look_later(); }

  void ask() {
    if (question_ != 0) return;
    question_ = peer_.requests().add(*this);
    asked_at_ = Clock::now();
    peer_.outbox().send(Flush{.id = question_});
  }
  [[nodiscard]] bool is_silent() const noexcept { return question_ != 0 && Clock::now() - asked_at_ >= patience_; }

  /// A peer that is only slow must get its message through in the end.
  void wait_longer_next_time() noexcept { patience_ = std::min(2 * patience_, most_patience); }
  void on_payload() noexcept { patience_ = least_patience; }
  void end() noexcept {
    timer_.cancel();
    forget_question();
  }

 private:
  static constexpr std::chrono::milliseconds pause{100};
  static constexpr std::chrono::milliseconds least_patience{250};
  static constexpr std::chrono::milliseconds most_patience{64'000};

  void on_answer(const Answer& /*answer*/) override {
    forget_question();
    on_answered_();
  }
  void forget_question() noexcept {
    if (question_ != 0) peer_.requests().remove(std::exchange(question_, 0));
  }

  PeerServices& peer_;
  Callback on_answered_;
  Timer timer_;
  std::uint64_t question_ = 0;
  Clock::time_point asked_at_;
  std::chrono::milliseconds patience_ = least_patience;
};

}  // namespace weft::detail
