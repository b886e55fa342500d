// Atomics that the peer's card applies. They go on one path, which keeps their order.
#pragma once

#include "transports/verbs/connection_manager.hpp"

namespace weft::detail::verbs {

class CardAtomics : Immovable {
 public:
  CardAtomics(EventLoop& loop, RkeyCache& rkeys, ConnectionManager& manager) noexcept
      : loop_(loop), rkeys_(rkeys), manager_(manager) {}

  void add(LaneAtomic& atomic) {
    queue_.push_back(atomic);
    pump_soon();
  }
  void pump_soon() noexcept {
    if (!queue_.empty()) loop_.defer(pump_);
  }

  /// Declines the atomics on a key that the peer has refused. They go to the peer's worker, which reports the reason.
  void on_refused(const Handle& key) {
    while (!queue_.empty() && queue_.front().key == key) pop_front(queue_)->on_outcome(Outcome::declined, 0);
  }

  void on_outcome(LaneAtomic& atomic, std::optional<LaneAtomic::Outcome> outcome, std::uint64_t before) {
    // A card has no swap, so it compares with the last value seen until that holds.
    const bool has_missed = atomic.request.kind == AtomicKind::swap && outcome == Outcome::applied &&
                            std::exchange(atomic.request.expected, before) != before;
    if (!outcome || has_missed) again_.push_back(atomic);
    if (--in_flight_ == 0) {
      is_swapping_ = false;
      queue_.splice(queue_.begin(), again_);
    }
    pump_soon();
    if (outcome && !has_missed) atomic.on_outcome(*outcome, before);
  }

  void close() noexcept {
    is_closed_ = true;
    pump_soon();
  }

 private:
  using Outcome = LaneAtomic::Outcome;

  void pump() {
    while (!queue_.empty() && (!is_swapping_ || is_closed_)) {
      LaneAtomic& atomic = queue_.front();
      const RemoteMemory* target = is_closed_ ? nullptr : rkeys_.find(atomic.key);
      if (target == nullptr && !is_closed_) return rkeys_.request(atomic.key);
      const bool is_possible = target != nullptr && is_for_card(atomic, *target);
      auto* qp = is_possible ? manager_.qp<BulkQp>(target->atomic_rail, 1) : nullptr;
      if (is_possible && qp == nullptr && manager_.rails()[target->atomic_rail].is_up() &&
          !manager_.rails()[target->atomic_rail].slots[1].is_refused())
        return manager_.want_path(target->atomic_rail, 1);
      if (qp != nullptr && !target->covers(qp->id())) return rkeys_.request(atomic.key);
      if (qp != nullptr && target->range(qp->id(), atomic.offset) == nullptr) qp = nullptr;
      if (qp != last_qp_ && in_flight_ != 0 && !is_closed_) return;
      queue_.pop_front();
      if (qp == nullptr) {
        atomic.on_outcome(Outcome::declined, 0);
        continue;
      }
      ++in_flight_;
      last_qp_ = qp;
      is_swapping_ = atomic.request.kind == AtomicKind::swap;
      qp->submit(atomic, *target);
      qp->flush_soon();
    }
  }

  [[nodiscard]] bool is_for_card(const LaneAtomic& atomic, const RemoteMemory& target) const noexcept {
    const std::size_t rail = target.atomic_rail;
    return rail < manager_.rails().size() && manager_.rails()[rail].was_up() &&
           manager_.rails()[rail].card->has_atomics() &&
           target.check(Access::read_write, atomic.offset, 8) == Refusal::none;
  }

  EventLoop& loop_;
  RkeyCache& rkeys_;
  ConnectionManager& manager_;
  List<LaneAtomic> queue_;
  List<LaneAtomic> again_;  // Atomics to retry. They go ahead of the queue, once none is in flight.
  unsigned in_flight_ = 0;
  const BulkQp* last_qp_ = nullptr;
  bool is_swapping_ = false;
  bool is_closed_ = false;
  Deferred pump_{Callback::to<&CardAtomics::pump>(this)};
};

}  // namespace weft::detail::verbs
