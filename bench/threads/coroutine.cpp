// An inline and a threaded worker take turns on one CPU, with the same peer. The coroutines mirror the plain loops.
#include "threads/threads.hpp"

#include <future>

#include "support/child.hpp"
#include "support/cpus.hpp"
#include "threads/loops.hpp"

namespace weft::bench {
namespace {

constexpr std::uint64_t ping_count = 20'000;

Future<> await_puts(const Side& near, std::span<const RemoteSlice> targets) {
  std::byte* const words = near.region.data();
  std::vector<Future<>> futures(window);
  for (std::size_t i = 0; i < stream_length + window; ++i) {
    Future<>& future = futures[i % window];
    if (i >= window) co_await future;
    if (i < stream_length) future = near.peer.put(word(words, i), targets[i]);
  }
  co_await near.peer.flush();
}

Future<> await_sends(const Side& near) {
  std::byte* const words = near.region.data();
  std::vector<Future<>> futures(window);
  for (std::size_t i = 0; i < stream_length + window; ++i) {
    Future<>& future = futures[i % window];
    if (i >= window) co_await future;
    if (i < stream_length) future = near.peer.send(word_tag, word(words, i));
  }
  co_await near.peer.receive(word_tag, {});
}

Future<> await_pings(const Side& near) {
  for (std::uint64_t number = 1; number <= ping_count; ++number) {
    std::uint64_t answer = ~number;
    Future<> sent = near.peer.send(ping_tag, std::span{&number, 1});
    co_await near.peer.receive(ping_tag, std::span{&answer, 1});
    co_await sent;
    verify(answer == number, "an answer");
  }
}

/// `get` would spin and then wake now and again, on the CPU that the coroutine is using.
void await_asleep(Future<> work) {
  std::promise<Result<void>> outcome;
  auto done = outcome.get_future();
  Future<> told = work.then([&](Result<void> result) { outcome.set_value(std::move(result)); });
  const Result<void> result = done.get();
  told.get();
  static_cast<void>(result.value());
}

void plain_pings(const Side& near) {
  for (std::uint64_t number = 1; number <= ping_count; ++number) ping(near, number);
}

double seconds_to_ping(const Side& near, const std::function<void()>& work) {
  double seconds = 0;
  while_answering(near, [&] { seconds = seconds_of(work); });
  return seconds;
}

}  // namespace

void coroutine() {
  start_far_side(stream_setup, polling_inline);
  Side driven{stream_setup, {.mode = Mode::inline_progress}};
  Side threaded{stream_setup, {.cpu = cpu_for(Role::caller)}};
  connect(driven);
  connect(threaded);
  child::call([] { pin_this_thread(Role::worker); });
  pin_this_thread(Role::caller);

  const auto compare = [&](const std::string& what, double count, auto timed, auto plain, auto awaiting) {
    std::vector<double> inline_rates, coroutine_rates, shares;
    for (int round = 0; round < 41; ++round) {
      inline_rates.push_back(count / 1e6 / timed(driven, plain));
      coroutine_rates.push_back(count / 1e6 / timed(threaded, [&] { await_asleep(threaded.worker.run(awaiting)); }));
      shares.push_back(100 * coroutine_rates.back() / inline_rates.back());
    }
    report("coroutine: " + what + ", with get() on an inline worker", median(inline_rates), "M/s");
    report("coroutine: " + what + ", on a threaded worker's thread", median(coroutine_rates), "M/s");
    report_at_least("coroutine: " + what + ", its share of inline", median(shares), "%", 90);
  };
  const std::vector driven_targets = remote_words(driven), threaded_targets = remote_words(threaded);
  compare(
      "8-byte puts", stream_length, seconds_to_put, [&] { put_words(driven, driven_targets); },
      [&] { return await_puts(threaded, threaded_targets); });
  compare(
      "8-byte sends", stream_length, seconds_to_send, [&] { send_words(driven); },
      [&] { return await_sends(threaded); });
  compare(
      "8-byte round trips", ping_count, seconds_to_ping, [&] { plain_pings(driven); },
      [&] { return await_pings(threaded); });
}

}  // namespace weft::bench
