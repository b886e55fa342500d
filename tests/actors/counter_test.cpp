// Waiting for a counter to reach a value.
#include "support/traffic.hpp"

#include <future>
#include <thread>

namespace weft::test {
namespace {

class Counters : public Pair {
 protected:
  Future<void> add(const Region& counter, std::uint64_t amount) const {
    return a->peer.put(std::span<const Element>{}, Signal::add(a->import(counter), amount),
                       Completion::visible_at_target);
  }
};

TEST_P(Counters, CompleteEachWaitAtItsOwnTargetAndNoSooner) {
  for (const Memory kind : all_memory) {
    const Region counter = b->memory(kind, 8);
    auto for_ten = b->worker.wait_counter(counter, 10);
    auto for_three = b->worker.wait_counter(counter, 3);
    auto also_for_three = b->worker.wait_counter(counter, 3);
    must(add(counter, 2));
    settle();
    EXPECT_FALSE(for_three.ready());

    must(add(counter, 1));
    EXPECT_EQ(must(for_three), 3U);
    EXPECT_EQ(must(also_for_three), 3U);
    settle();
    EXPECT_FALSE(for_ten.ready());

    must(add(counter, 100));
    EXPECT_EQ(must(for_ten), 103U);
  }
}

TEST_P(Counters, ThatAreAlreadyThereNeedNoSignal) {
  const Region counters = b->memory(Memory::heap, 16);
  store_word(counters.bytes(), 8, 4 * GiB + 5);
  EXPECT_EQ(must(b->worker.wait_counter(counters.slice(0, 8), 0)), 0U);
  EXPECT_EQ(must(b->worker.wait_counter(counters.slice(8, 8), 4 * GiB)), 4 * GiB + 5);
}

TEST_P(Counters, AreMovedByAtomicsToo) {
  for (const Memory kind : all_memory) {
    const Region counter = b->memory(kind, 8);
    auto reached = b->worker.wait_counter(counter, 9);
    must(a->peer.fetch_add(a->import(counter), 4));
    must(a->peer.swap(a->import(counter), 9));
    EXPECT_EQ(must(reached), 9U);
  }
}

TEST_P(Counters, MustBeAlignedWordsInsideTheirRegion) {
  const Region counters = b->memory(Memory::allocated, 16);
  EXPECT_TRUE(fails(b->worker.wait_counter(counters.slice(4, 8), 1), Errc::misaligned));
  EXPECT_TRUE(fails(b->worker.wait_counter(counters.slice(16, 8), 1), Errc::out_of_bounds));
  EXPECT_TRUE(fails(b->worker.wait_counter(Slice{}, 1), Errc::invalid_argument));

  // It is the address that counts, not the offset.
  const Region odd = b->context.register_memory(counters.bytes().subspan(1, 8));
  EXPECT_TRUE(fails(b->worker.wait_counter(odd, 1), Errc::misaligned));
  EXPECT_TRUE(fails(add(odd, 1), Errc::misaligned));
  EXPECT_TRUE(untouched(counters.bytes()));
}

TEST_P(Counters, WakeASleepingWorker) {
  connect({{"spin", "0"}});
  for (const Memory kind : all_memory) {
    const Region counter = b->memory(kind, 8);
    // After the first round, a peer on shared memory adds to an allocated counter without its owner's help.
    for (std::uint64_t round = 1; round <= 10; ++round) {
      std::promise<void> taken;
      std::future<void> worker_taken = taken.get_future();
      std::future<std::uint64_t> sleeper = std::async(std::launch::async, [&] {
        b->worker.progress();  // An inline worker now sleeps on this thread.
        taken.set_value();
        return must(b->worker.wait_counter(counter, round));
      });
      worker_taken.wait();
      std::this_thread::sleep_for(2ms);
      auto added = add(counter, 1);
      while (sleeper.wait_for(0s) != std::future_status::ready) {
        a->worker.progress();
        std::this_thread::yield();
      }
      ASSERT_EQ(sleeper.get(), round) << kind;
      b->worker.progress();
      must(added);
    }
  }
}

WEFT_ON_EVERY_LINK(Counters);

}  // namespace
}  // namespace weft::test
