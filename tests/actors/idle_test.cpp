// A worker with nothing to do sleeps, gives memory back, and still wakes.
#include "support/traffic.hpp"

#include <ctime>
#include <fstream>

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

  constexpr int workers = 2;
  // Under emulation one heartbeat takes milliseconds. Workers that spun would take a half each.
  const double most = emulated ? 0.1 : 0.01;
  double share = 1;
  // One of the first seconds may go to giving back the memory that earlier cases left in the pool.
  for (int second = 0; second < 5 && share >= most; ++second) {
    const auto cpu_before = process_cpu_time();
    const auto start = std::chrono::steady_clock::now();
    EXPECT_FALSE(receive.wait_for(1s));
    share = (process_cpu_time() - cpu_before) / (std::chrono::steady_clock::now() - start) / workers;
  }
  EXPECT_LT(share, most);

  b->peer.send(Tag{1}, {});
  EXPECT_TRUE(succeeds(receive));
  must(a->peer.fetch_add(a->import(counter), 1));
  EXPECT_TRUE(succeeds(reached));
}

WEFT_ON_EVERY_LINK(IdleWorker);

std::size_t resident_ring_bytes() {
  std::ifstream mappings{"/proc/self/smaps"};
  std::size_t total = 0;
  bool is_ring = false;
  for (std::string line; std::getline(mappings, line);) {
    is_ring |= line.find("weft-rings") != std::string::npos;
    if (line.starts_with("Rss:") && std::exchange(is_ring, false)) total += std::stoul(line.substr(4)) * KiB;
  }
  return total;
}

using IdleRing = Pair;

TEST_P(IdleRing, GivesItsPagesBackAndKeepsWhatIsUnread) {
  const auto carry = [&](Side& from, Side& to) {
    for (std::uint64_t seed = 0; seed < 2100; ++seed) {
      const Bytes payload = pattern(seed % 8 == 0 ? 4 * KiB : 8, seed);
      must(from.peer.send(Tag{1}, payload));
      ASSERT_TRUE(receives(to.worker, Tag{1}, payload.size(), seed));
    }
  };
  carry(*a, *b);
  carry(*b, *a);
  constexpr std::size_t ends = 2;
  EXPECT_GT(resident_ring_bytes(), ends * MiB);
  EXPECT_TRUE(eventually([] { return resident_ring_bytes() <= ends * 32 * KiB; }));

  // Only `a` works meanwhile, so these stay in the ring for longer than it takes to go quiet.
  Sends sends;
  for (std::uint64_t seed = 0; seed < 20; ++seed) sends.add(a->peer, Tag{2}, 4 * KiB, seed);
  const auto end = std::chrono::steady_clock::now() + 1300ms;
  while (std::chrono::steady_clock::now() < end) a->worker.progress(50ms);
  for (std::uint64_t seed = 0; seed < 20; ++seed) EXPECT_TRUE(receives(b->worker, Tag{2}, 4 * KiB, seed));
  EXPECT_TRUE(sends.finish());
  carry(*b, *a);
}

INSTANTIATE_TEST_SUITE_P(Lanes, IdleRing, ::testing::Values(Link{"shm", Mode::inline_progress}), link_name);

}  // namespace
}  // namespace weft::test
