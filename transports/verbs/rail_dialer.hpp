// Decides when a rail is dialled: after a pause that doubles from 10 ms to 10 s, and once the peer's address is known.
//
// On RoCE, connecting a queue pair has the kernel look the peer up, and blocks for a second if nobody answers. So a
// thread does that first, and the worker then finds the answer waiting.
#pragma once

#include "engine/support/text.hpp"
#include "transports/net/backoff.hpp"
#include "transports/verbs/connection_manager.hpp"

namespace weft::detail::verbs {

class ConnectionManager::RailDialer : Immovable {
 public:
  RailDialer(ConnectionManager& manager, std::size_t rail) noexcept : manager_(manager), rail_(rail) {}

  void dial() {
    timer_.cancel();
    if (resolution_) return;
    Rail& rail = manager_.rails_[rail_];
    const Result<void> started = attempt([&] {
      rail.path = PathRecord::from(rail.card->context(), *rail.port, rail.path.remote, manager_.environment_.config);
      if (rail.path.local.fabric != Fabric::infiniband) resolution_ = resolve(rail, manager_.resources_.wakeup());
    });
    if (!resolution_) on_resolved(started.failure());
  }

  void on_wakeup() {
    // Acquire: pairs with the look-up's thread, which has written the failure.
    if (resolution_ && resolution_->is_done.load(std::memory_order_acquire))
      on_resolved(std::exchange(resolution_, {})->failure);
  }

  void on_failure() { manager_.environment_.loop.set(timer_, backoff_.on_failure(Clock::now())); }
  void on_up() noexcept { backoff_.on_connected(Clock::now()); }
  void stop() noexcept {
    timer_.cancel();
    resolution_.reset();
  }
  [[nodiscard]] bool is_pausing() const noexcept { return timer_.is_set(); }

  /// The flow label of the rail's first queue pair. It changes with each dial, so that the switches may choose another
  /// route.
  std::uint32_t first_label = 0;

 private:
  struct Resolution {
    std::atomic<bool> is_done{false};
    Error failure;
  };

  static std::shared_ptr<Resolution> resolve(const Rail& rail, std::shared_ptr<Fd> wakeup) {
    auto result = std::make_shared<Resolution>();
    start_thread("weft-rail", [result, card = rail.card, path = rail.path, wakeup = std::move(wakeup)] {
      ibv_ah_attr address = path.address(0);
      if (!Owned<ibv_ah>{ibv_create_ah(card->domain(), &address)}) {
        const std::string cause = system_message(errno);
        result->failure = make_error(Errc::unreachable, "cannot find ", path.remote.name.text(), ": ", cause);
      }
      result->is_done.store(true, std::memory_order_release);
      ring_event_fd(wakeup->get());
    }).detach();
    return result;
  }

  void on_resolved(const Error& failure) {
    if (failure) return manager_.fail_rail(rail_, failure.message());
    first_label = random_value<std::uint16_t>();
    manager_.dial_qps(rail_);
  }

  ConnectionManager& manager_;
  std::size_t rail_;
  std::shared_ptr<Resolution> resolution_;
  RedialBackoff backoff_;
  Timer timer_{Callback::to<&RailDialer::dial>(this), Timer::Kind::quiet};
};

}  // namespace weft::detail::verbs
