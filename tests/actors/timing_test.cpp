// What the future of a put or a read says of its bytes and its time.
#include "support/freeze.hpp"
#include "support/traffic.hpp"

namespace weft::test {
namespace {

using TransferTiming = Pair;

TEST_P(TransferTiming, EveryFormTellsItsBytes) {
  for (const Memory kind : all_memory) {
    for (const std::size_t size : small_and_large) {
      const Region local = a->memory(kind, size), target = b->memory(kind, size);
      const RemoteRegion remote = a->import(target);
      const std::array list{Element{local.slice(0, 10), remote.slice(50, 10)},
                            Element{local.slice(20, 5), remote.slice(0, 5)}};
      EXPECT_EQ(must(a->peer.put(local, remote).timing()).bytes, size);
      EXPECT_EQ(must(a->peer.read(local, remote).timing()).bytes, size);
      EXPECT_EQ(must(a->peer.put(local, remote, Signal::note(1)).timing()).bytes, size);
      EXPECT_EQ(must(a->peer.put(list).timing()).bytes, 15U);
    }
  }
}

TEST_P(TransferTiming, RunsFromTheCallToTheCompletionAndNotToTheLook) {
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;
  constexpr std::chrono::milliseconds pause{5};
  const Region local = a->memory(Memory::heap, large_size), target = b->memory(Memory::heap, large_size);
  Freeze frozen{a->worker};
  const Clock::time_point before = Clock::now();
  Future<> read = a->peer.read(local, a->import(target));
  std::this_thread::sleep_for(pause);
  frozen.thaw();
  ASSERT_TRUE(read.wait_for(patience));
  const Seconds at_most = Clock::now() - before;
  std::this_thread::sleep_for(pause);
  const Timing timing = must(read.timing());
  EXPECT_GE(timing.seconds, Seconds{pause}.count());
  EXPECT_LE(timing.seconds, at_most.count());
}

TEST_P(TransferTiming, AFailurePassesOnAndOtherOperationsHaveNone) {
  const Region local = a->memory(Memory::heap, small_size);
  EXPECT_TRUE(fails(a->peer.put(local, a->import(local)).timing(), Errc::wrong_peer));
  EXPECT_TRUE(fails(a->peer.send(Tag{1}, local).timing(), Errc::invalid_argument, "put or a read"));
  EXPECT_TRUE(fails(a->peer.flush().timing(), Errc::invalid_argument, "put or a read"));
}

WEFT_ON_EVERY_LINK(TransferTiming);

}  // namespace
}  // namespace weft::test
