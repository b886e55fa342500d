// Decides when a rail is dialled: after a pause that doubles from 10 ms to 10 s, and once the peer's address is known.
//
// On RoCE, connecting a queue pair has the kernel look the peer up, and blocks for a second if nobody answers. So a
// thread does that first, and the worker then finds the answer waiting.
#pragma once

#include "engine/support/text.hpp"
#include "transports/verbs/switchboard.hpp"

namespace weft::detail::verbs {

class Switchboard::Dialer : Immovable {
 public:
  Dialer(Switchboard& board, std::size_t rail) noexcept : board_(board), rail_(rail) {}

  void dial() {
    timer_.cancel();
    if (look_up_) return;
    Rail& rail = board_.rails_[rail_];
    const Result<void> started = attempt([&] {
      rail.course = Course::from(rail.card->context(), *rail.port, rail.course.remote, board_.environment_.config);
      if (rail.course.local.fabric != Fabric::infiniband) look_up_ = look_up(rail, board_.hub_.bell());
    });
    if (!look_up_) go_on(started.failure());
  }

  void on_bell() {
    // Acquire: pairs with the look-up's thread, which has written the failure.
    if (look_up_ && look_up_->is_done.load(std::memory_order_acquire)) go_on(std::exchange(look_up_, {})->failure);
  }

  void on_failure() {
    using namespace std::chrono_literals;
    // A rail that lived for a second was no false dawn, so its back-off starts afresh.
    if (up_since_ && Clock::now() - *std::exchange(up_since_, {}) > 1s) pause_ = {};
    pause_ = std::clamp<std::chrono::nanoseconds>(2 * pause_, 10ms, 10s);
    board_.environment_.loop.set(timer_, pause_);
  }
  void on_up() { up_since_ = Clock::now(); }
  void stop() noexcept {
    timer_.cancel();
    look_up_.reset();
  }
  [[nodiscard]] bool is_pausing() const noexcept { return timer_.is_set(); }

  /// New at each dial, so that a rail does not keep to a way through the switches that has failed.
  std::uint32_t first_label = 0;

 private:
  struct LookUp {
    std::atomic<bool> is_done{false};
    Error failure;
  };

  static std::shared_ptr<LookUp> look_up(const Rail& rail, std::shared_ptr<Fd> bell) {
    auto result = std::make_shared<LookUp>();
    start_thread("weft-rail", [result, card = rail.card, course = rail.course, bell = std::move(bell)] {
      ibv_ah_attr address = course.address(0);
      if (!Owned<ibv_ah>{ibv_create_ah(card->domain(), &address)}) {
        const std::string cause = system_message(errno);
        result->failure = make_error(Errc::unreachable, "cannot find ", course.remote.name.text(), ": ", cause);
      }
      result->is_done.store(true, std::memory_order_release);
      ring_event_fd(bell->get());
    }).detach();
    return result;
  }

  void go_on(const Error& failure) {
    if (failure) return board_.fail_rail(rail_, failure.message());
    first_label = random_value<std::uint16_t>();
    board_.dial_lines(rail_);
  }

  Switchboard& board_;
  std::size_t rail_;
  std::shared_ptr<LookUp> look_up_;
  std::chrono::nanoseconds pause_{};
  std::optional<Clock::time_point> up_since_;
  Timer timer_{Callback::to<&Dialer::dial>(this), Timer::Kind::quiet};
};

}  // namespace weft::detail::verbs
