// A worker with nothing to do sleeps, and still wakes.
#include "support/traffic.hpp"

#include <ctime>

namespace weft::test {
namespace {

std::chrono::duration<double> process_cpu_time() {
  timespec time{};
  EXPECT_EQ(::clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time), 0);
  return std::chrono::seconds{time.tv_sec} + std::chrono::nanoseconds{time.tv_nsec};
}

using IdleWorker = Pair;

TEST_P(IdleWorker, UsesUnderOnePercentOfACore) {
  // Traffic first, so that every poller has been awake.
  const Region source = a->filled(Memory::allocated, long_size, 1);
  const Region target = b->memory(Memory::allocated, long_size);
  must(a->peer.put(source, a->import(target)));
  must(a->peer.read(source, a->import(target)));
  ASSERT_TRUE(delivers(a->peer, b->worker));
  ASSERT_TRUE(delivers(b->peer, a->worker));

  // Waits of any kind must not keep a worker awake. Inline workers sleep inside the wait on this thread.
  const Region counter = b->memory(Memory::allocated, 8);
  auto reached = b->worker.wait_counter(counter, 1);
  auto receive = a->worker.receive(Tag{1}).timeout(1h);
  EXPECT_FALSE(receive.wait_for(200ms));

  const auto cpu_before = process_cpu_time();
  const auto start = std::chrono::steady_clock::now();
  EXPECT_FALSE(receive.wait_for(1s));
  const double cores = (process_cpu_time() - cpu_before) / (std::chrono::steady_clock::now() - start);
  constexpr int workers = 2;
  // Under emulation one heartbeat takes milliseconds. Workers that spun would take a half each.
  EXPECT_LT(cores / workers, emulated ? 0.1 : 0.01);

  b->peer.send(Tag{1}, {});
  EXPECT_TRUE(succeeds(receive));
  must(a->peer.fetch_add(a->import(counter), 1));
  EXPECT_TRUE(succeeds(reached));
}

WEFT_ON_EVERY_LINK(IdleWorker);

}  // namespace
}  // namespace weft::test
