// What the rest of Weft sees of RDMA. It names nothing of libibverbs, which a build may lack.
#pragma once

#include <coroutine>
#include <memory>

#include "transports/api/environment.hpp"
#include "transports/api/lane.hpp"
#include "transports/verbs/ports.hpp"

namespace weft::detail::verbs {

/// A context's RDMA devices, which are opened when first needed. Null if there is none, and then `why_no_cards` says
/// what to do.
std::shared_ptr<CardRegistry> find_cards();
std::string why_no_cards();
/// False in a build without libibverbs.
bool is_built_in() noexcept;
/// Every port, usable or not.
std::vector<PortDescription> list_ports(CardRegistry& cards, const Config& config);

/// What one worker keeps on the cards.
std::shared_ptr<WorkerResources> make_worker_resources(EventLoop& loop, std::shared_ptr<CardRegistry> cards);

struct LaneSetup {
  std::vector<PortDescription> ports;  ///< This side's, in the order of its offer.
  PortOffer offer;                     ///< The listening side's.
  std::optional<RailPlan> plan;        ///< On the connecting side.
  Error without_rails;                 ///< Why tcp may not stand in, or empty if it may.
  bool peer_has_gpus = false;
  bool peer_has_card_atomics = false;
};

/// A verbs lane sets its queue pairs up before it is started: `co_await lane`, which throws if it cannot.
class StartingLane : public Lane {
 public:
  [[nodiscard]] bool await_ready() const noexcept { return is_settled_; }
  void await_suspend(std::coroutine_handle<> routine) noexcept { routine_ = routine; }
  void await_resume() const {
    if (failure_) failure_.raise();
  }

 protected:
  void settle(EventLoop& loop, Error failure) {
    if (std::exchange(is_settled_, true)) return;
    failure_ = std::move(failure);
    loop.defer(resume_);
  }

 private:
  void resume() {
    if (routine_) std::exchange(routine_, {}).resume();  // It may destroy the lane.
  }

  bool is_settled_ = false;
  Error failure_;
  std::coroutine_handle<> routine_;
  Deferred resume_{Callback::to<&StartingLane::resume>(this)};
};

/// `tcp` is the connection's own lane, not yet started.
std::unique_ptr<StartingLane> make_lane(const Environment& environment, std::unique_ptr<Lane> tcp, LaneSetup setup);

}  // namespace weft::detail::verbs
