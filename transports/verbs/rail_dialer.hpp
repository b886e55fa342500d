// The waits in connecting one rail: for the peer's address to be resolved, for the first answer, and before the next
// dial, which is a pause that doubles from 10 ms to 10 s.
//
// On RoCE, connecting a queue pair has the kernel look the peer up, and blocks for a second if nobody answers. So on
// either side a thread does that first, and the worker then finds the answer waiting.
#pragma once

#include "engine/support/text.hpp"
#include "transports/net/backoff.hpp"
#include "transports/verbs/connection_manager.hpp"

namespace weft::detail::verbs {

class ConnectionManager::RailDialer : Immovable {
 public:
  RailDialer(ConnectionManager& manager, std::size_t rail) noexcept : manager_(manager), rail_(rail) {}

  /// The manager's `on_resolved` follows, perhaps inside this call.
  void resolve() {
    if (resolution_) return;
    const Rail& rail = manager_.rails_[rail_];
    const Result<void> started = attempt([&] {
      if (rail.path.local.fabric != Fabric::infiniband) resolution_ = look_up(rail, manager_.resources_.wakeup());
    });
    if (!resolution_) manager_.on_resolved(rail_, started.failure());
  }

  void on_wakeup() {
    // Acquire: pairs with the look-up's thread, which has written the failure.
    if (resolution_ && resolution_->is_done.load(std::memory_order_acquire))
      manager_.on_resolved(rail_, std::exchange(resolution_, {})->failure);
  }

  // The rest is for the connecting side.

  /// A new rail's first request has been posted. Only the network can make it late, and not the peer's worker.
  void on_first_probe() { loop().set(late_timer_, longest_first_answer); }
  /// A pair of ports that most likely has no route is tried again only rarely.
  void on_failure(bool is_hopeless) {
    late_timer_.cancel();
    loop().set(pause_timer_, is_hopeless ? std::chrono::minutes{10} : backoff_.on_failure(Clock::now()));
  }
  void on_up() noexcept {
    late_timer_.cancel();
    backoff_.on_connected(Clock::now());
  }
  [[nodiscard]] bool is_pausing() const noexcept { return pause_timer_.is_set(); }
  void end_pause() noexcept {
    pause_timer_.cancel();
    manager_.review_soon();
  }
  void stop() noexcept {
    late_timer_.cancel();
    pause_timer_.cancel();
    resolution_.reset();
  }

  /// The flow label of the rail's first queue pair. It changes with each dial, so that the switches may choose another
  /// route.
  std::uint32_t first_label = 0;

 private:
  /// A card gives up only after WEFT_PATH_TIMEOUT. The next best rail is dialled long before.
  static constexpr std::chrono::milliseconds longest_first_answer{500};

  struct Resolution {
    std::atomic<bool> is_done{false};
    Error failure;
  };

  static std::shared_ptr<Resolution> look_up(const Rail& rail, std::shared_ptr<Fd> wakeup) {
    auto result = std::make_shared<Resolution>();
    start_thread("weft-rail", [result, card = rail.card, path = rail.path, wakeup = std::move(wakeup)]() mutable {
      ibv_ah_attr address = path.address(0);
      if (!Owned<ibv_ah>{ibv_create_ah(card->domain(), &address)}) {
        const std::string cause = system_message(errno);
        result->failure = make_error(Errc::unreachable, "cannot find ", path.remote.name.text(), ": ", cause);
      }
      card.reset();
      result->is_done.store(true, std::memory_order_release);
      ring_event_fd(wakeup->get());
    }).detach();
    return result;
  }

  [[nodiscard]] EventLoop& loop() const noexcept { return manager_.environment_.loop; }
  void on_late() { manager_.on_late(rail_); }

  ConnectionManager& manager_;
  std::size_t rail_;
  std::shared_ptr<Resolution> resolution_;
  RedialBackoff backoff_;
  Timer pause_timer_{Callback::to<&RailDialer::end_pause>(this), Timer::Kind::quiet};
  Timer late_timer_{Callback::to<&RailDialer::on_late>(this), Timer::Kind::quiet};
};

}  // namespace weft::detail::verbs
