// Waiting for counters.
#include "actors/worker/counter_watch.hpp"

#include <sys/epoll.h>

#include "actors/worker/gpu_counter_wait.hpp"
#include "actors/worker/worker_core.hpp"
#include "engine/memory/race_hints.hpp"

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

class CounterWait final : public Operation<std::uint64_t>, CounterWatch::Wait {
 public:
  CounterWait(WorkerCore& worker, const LocalBytes& counter, std::uint64_t goal)
      : Operation(*worker.executor),
        Wait(reinterpret_cast<std::uint64_t*>(counter.data), goal),
        worker_(worker),
        held_(counter) {}

 private:
  void start() override {
    if (const std::uint64_t now = Wait::value(); now >= target) return on_reached(now);
    if (worker_.is_stopping()) return give_up(WorkerCore::destroyed());
    worker_.counters().add(*this);
  }
  void stop(Errc reason) override { give_up(stopped(reason, concat("The counter stands at ", Wait::value(), "."))); }
  void on_reached(std::uint64_t reached) override {
    hint_acquire(word);
    unlink();
    held_ = {};
    finish(reached);
  }
  void give_up(const Error& cause) override {
    unlink();
    held_ = {};
    finish_with(error(cause));
  }
  [[nodiscard]] std::string describe() const override { return concat("wait for a counter to reach ", target); }

  WorkerCore& worker_;
  HeldBytes held_;
};

Error check_counter(const Slice& counter, LocalBytes& bytes) {
  if (!resolve(counter, false, bytes)) return why_unusable(counter);
  if (bytes.size != 8)
    return make_error(Errc::invalid_argument, "is a slice of ", bytes.size, " bytes, but must have 8.");
  if (reinterpret_cast<std::uintptr_t>(bytes.data) % 8 != 0) {
    return make_error(Errc::misaligned, "at offset ", counter.offset(), " is not 8-byte aligned.");
  }
  return {};
}

}  // namespace

Future<std::uint64_t> wait_counter(WorkerCore& worker, const Slice& counter, std::uint64_t target) {
  LocalBytes bytes;
  Error error = check_counter(counter, bytes);
  if (!error && &bytes.region->domain() != &worker.domain)
    error = {Errc::invalid_argument, "lies in a region of another context."};
  if (error) return Future<std::uint64_t>{blame("wait_counter", "the counter", error)};
  if (!is_on_host(bytes)) return wait_gpu_counter(worker, bytes, target);
  return launch<CounterWait>(*worker.executor, worker, bytes, target);
}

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

void CounterWatch::give_up_all(const Error& cause) {
  while (!waits_.empty()) waits_.begin()->give_up(cause);
}

}  // namespace weft::detail
