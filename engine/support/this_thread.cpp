// Thread numbers and the queue of continuations.
#include "engine/support/this_thread.hpp"

#include <bitset>

#include "engine/support/fork.hpp"
#include "engine/support/system.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {
namespace {
constinit ProcessMutex numbers_mutex;
constinit std::bitset<ThisThread::max_threads> numbers_taken;
}  // namespace

std::uint32_t ThisThread::take_number() {
  const ThreadExitHook& hook = made_once([] {
    return ThreadExitHook{[](void* /*unused*/) {
      const std::scoped_lock lock{numbers_mutex};
      numbers_taken[std::exchange(state.number, 0)] = false;
      state.memo = {};
    }};
  });
  const std::scoped_lock lock{numbers_mutex};
  for (std::uint32_t number = 1; number < max_threads; ++number) {
    if (numbers_taken[number]) continue;
    numbers_taken[number] = true;
    hook.arm();
    return state.number = number;
  }
  make_error(Errc::limit_exceeded, "more than ", max_threads - 1, " threads use Weft at once").raise();
}

void ThisThread::schedule(Continuation& continuation) noexcept {
  continuation.next_continuation = nullptr;
  (state.first == nullptr ? state.first : state.last->next_continuation) = &continuation;
  state.last = &continuation;
  if (state.holds == 0 && !state.running) run_continuations();
}

Continuation* ThisThread::run_or_take_continuations() noexcept {
  while (state.first != nullptr && state.first->runs_anywhere)
    std::exchange(state.first, state.first->next_continuation)->resume();
  return std::exchange(state.first, nullptr);
}

void ThisThread::schedule_all(Continuation* first) noexcept {
  hold();  // One that blocks has to find the later ones in the queue.
  while (first != nullptr) schedule(*std::exchange(first, first->next_continuation));
  unhold();
}

bool ThisThread::run_continuations() noexcept {
  if (state.first == nullptr || state.holds != 0) return false;
  const bool outer = std::exchange(state.running, true);
  while (Continuation* continuation = state.first) {
    state.first = continuation->next_continuation;
    continuation->resume();
  }
  state.running = outer;
  return true;
}

}  // namespace weft::detail
