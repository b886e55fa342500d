// Futures that stand for other futures: a coroutine's, and that of when_all.
#include <weft/when_all.hpp>

#include <sched.h>

#include "engine/support/text.hpp"

namespace weft::detail {

Error empty_future_error() {
  return make_error(Errc::invalid_argument, "the future is empty: its outcome was taken, or it was moved from");
}

// Acquire and release: the lock guards the relay's other fields.
void Relay::lock() noexcept {
  while (locked_.exchange(true, std::memory_order_acquire)) ::sched_yield();
}
void Relay::unlock() noexcept { locked_.store(false, std::memory_order_release); }

void Relay::follow(StateBase* awaited) {
  lock();
  awaited_ = awaited;
  const Errc reason = reason_;
  const Clock::time_point when = when_;
  unlock();
  if (awaited != nullptr && when != Clock::time_point::max()) awaited->interrupt(reason, when);
}

Ref<StateBase> Relay::awaited() noexcept {
  lock();
  Ref<StateBase> state{awaited_};
  unlock();
  return state;
}

void Relay::interrupt(Errc reason, Clock::time_point when) {
  Ref<StateBase> state;
  // A loop, here and below, because a chain of continuations may be longer than the stack is deep.
  for (Relay* relay = this; relay != nullptr; relay = state ? state->relay() : nullptr) {
    relay->lock();
    if (when < relay->when_) {
      relay->reason_ = reason;
      relay->when_ = when;
    }
    relay->unlock();
    state = relay->awaited();
  }
  if (state) state->interrupt(reason, when);
}

Executor* Relay::driver() noexcept {
  Ref<StateBase> state = awaited();
  while (state && state->relay() != nullptr) state = state->relay()->awaited();
  return state ? state->driver() : nullptr;
}

Future<void> Join::start() {
  Future<void> future{this};
  runs_anywhere = true;
  resume();
  return future;
}

/// Waits for the parts one after another; they run side by side regardless.
void Join::resume() noexcept {
  // Relaxed: other threads read the position only as a hint.
  for (std::size_t next = next_.load(std::memory_order_relaxed); next < parts_.size(); ++next) {
    next_.store(next, std::memory_order_relaxed);
    if (!parts_[next]->ready() && parts_[next]->attach(*this)) return;
  }
  // The first failure is passed on, and stands for the others until the program has seen it.
  bool is_first = true;
  for (const Ref<StateBase>& part : parts_) {
    if (part->failure) std::exchange(is_first, false) ? part->read_by_proxy() : part->failure.detail_mark_seen();
  }
  succeed();
}

void Join::interrupt(Errc reason, Clock::time_point when) {
  for (const Ref<StateBase>& part : parts_) {
    if (!part->ready()) part->interrupt(reason, when);
  }
}

/// The parts may need different workers, and each other, so each call names the next unfinished one's.
Executor* Join::driver() noexcept {
  const std::size_t first = next_.load(std::memory_order_relaxed);
  for (std::size_t tries = std::min<std::size_t>(parts_.size(), 64); tries != 0; --tries) {
    StateBase& part = *parts_[first + turn_.fetch_add(1, std::memory_order_relaxed) % (parts_.size() - first)];
    if (!part.ready()) return part.driver();
  }
  return parts_.empty() ? nullptr : parts_[first]->driver();
}

}  // namespace weft::detail
