// Polling the counters, and sleeping on their bell.
#include "actors/worker/counter_watch.hpp"

#include <sys/epoll.h>

namespace weft::detail {
namespace {

/// All the workers of a context hear one bell, so none may reset it. Each watches it through an edge-triggered epoll
/// descriptor of its own instead, which is readable once for each ring.
Fd listen_for_edges(int bell) {
  Fd edges{::epoll_create1(EPOLL_CLOEXEC)};
  epoll_event event{.events = EPOLLIN | EPOLLET, .data = {}};
  if (!edges || ::epoll_ctl(edges.get(), EPOLL_CTL_ADD, bell, &event) != 0)
    throw_system_error("watch the counter bell");
  return edges;
}

}  // namespace

CounterWatch::CounterWatch(EventLoop& loop, KeyTable& keys, bool has_silent_writers)
    : Poller(loop),
      keys_(keys),
      has_silent_writers_(has_silent_writers),
      edges_(listen_for_edges(keys.counter_bell())),
      watch_(loop, edges_.get(), Callback::to<&CounterWatch::on_bell>(this)) {}

bool CounterWatch::poll() {
  bool has_worked = false;
  for (auto at = waits_.begin(); at != waits_.end();) {
    Wait& wait = *at++;
    if (const std::uint64_t value = wait.value(); value >= wait.target) {
      wait.on_reached(value);
      has_worked = true;
    } else if (at != waits_.end() && at->word == wait.word) {
      // The other waits on this word have higher targets, so they are skipped.
      at = waits_.upper_bound(
          wait.word, [](const std::uint64_t* word, const Wait& other) { return std::less<>{}(word, other.word); });
    }
  }
  return has_worked;
}

Poller::WakeUp CounterWatch::arm() {
  if (waits_.empty()) return WakeUp::certain;
  if (!std::exchange(is_counted_asleep_, true)) ++keys_.public_table().sleeping_watchers;
  watch_.await_readable();
  if (has_silent_writers_) loop().set(look_, std::chrono::milliseconds{1});
  return WakeUp::racy;  // A counter may have moved before `sleeping_watchers` rose, and rung no bell.
}

void CounterWatch::disarm() {
  if (std::exchange(is_counted_asleep_, false)) --keys_.public_table().sleeping_watchers;
}

void CounterWatch::on_bell() {
  epoll_event event{};
  ::epoll_wait(edges_.get(), &event, 1, 0);
  activate();
}

void CounterWatch::look() {
  if (std::ranges::any_of(waits_, [](const Wait& wait) { return wait.value() >= wait.target; })) return activate();
  if (!waits_.empty()) loop().set(look_, std::chrono::milliseconds{1});
}

}  // namespace weft::detail
