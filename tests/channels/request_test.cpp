// When posts go out, and how a kernel or the host learns that they have arrived.
#include "channels/rig.hpp"
#include "support/freeze.hpp"

#include <thread>

namespace weft::test {
namespace {

constexpr Part some_bytes{0, 3, 16, 20'000};
constexpr std::size_t target_size = 24'000;

using Requests = Rig;

TEST_P(Requests, AreDoneWhenTheDataIsAtTheTarget) {
  prepare(target_size);
  std::uint64_t count = 0;
  for (const bool no_delay : {false, true}) {
    for (const Call& completion : {wait_request(list), poll_request(list)}) {
      const Part next{data, ++count, 0, some_bytes.size};
      Calls calls{put(list, next, {tally}).no_delay(no_delay).with_request(), completion, test_request(list)};
      if (ends_in_gpu(route()))
        calls.insert(calls.end(), {read_counter(counters, 0, count), compare(source, target, next)});
      EXPECT_TRUE(plays(shape(), calls));
      expect(next);
      EXPECT_TRUE(is_as_expected()) << "put " << count;
      EXPECT_EQ(word_at(words), count);
      catch_up(b->worker);
    }
  }
}

TEST_P(Requests, AreNotNeededForAPostToGoOut) {
  prepare(target_size);
  EXPECT_TRUE(plays(shape(), {put(list, some_bytes, {tally})}));
  EXPECT_TRUE(succeeds(wait(b->worker.wait_counter(words.slice(0, 8), 1), 5s)));
  expect(some_bytes);
  EXPECT_TRUE(is_as_expected());
}

WEFT_WAITING_IN_SCENES(Requests, some_scenes());

using SlowPeer = Rig;

TEST_P(SlowPeer, KeepsARequestPendingPastAWaitsLimit) {
  prepare(target_size);
  Freeze frozen{b->worker};
  Launch launch{shape(),
                {put(list, some_bytes, {tally}).no_delay().with_request(),
                 wait_request(list).within(20ms).gives(Status::timed_out).in_block(0),
                 test_request(list).gives(Status::pending).in_block(0), mark().in_block(0), wait_request(list)}};
  launch.await_mark();
  frozen.thaw();
  EXPECT_TRUE(launch.finish());
  expect(some_bytes);
  EXPECT_TRUE(has_arrived(1));
}

TEST_P(SlowPeer, KeepsARequestOfNoBytesPendingBehindEarlierPosts) {
  prepare(target_size);
  Freeze frozen{b->worker};
  EXPECT_TRUE(plays(
      shape(), {put(list, some_bytes), put(list, {data}).with_request(), test_request(list).gives(Status::pending)}));
  frozen.thaw();
  expect(some_bytes);
  EXPECT_TRUE(has_arrived(0));
}

TEST_P(SlowPeer, HoldsUpAFlush) {
  prepare(target_size);
  Freeze frozen{b->worker};
  EXPECT_TRUE(plays(shape(), {put(list, some_bytes, {tally}).on_channel(5)}));
  Future<void> flushed = list.flush();
  EXPECT_FALSE(flushed.wait_for(20ms));
  frozen.thaw();
  EXPECT_TRUE(succeeds(flushed));
  expect(some_bytes);
  EXPECT_TRUE(is_as_expected());
}

WEFT_IN_SCENES(SlowPeer, scenes(served_routes));

using InlineWorker = Rig;

TEST_P(InlineWorker, SendsWhatADroppedListLeftOnceItIsDriven) {
  prepare(target_size, {}, Mode::inline_progress);
  EXPECT_TRUE(plays(shape(), {put(list, some_bytes, {tally}).no_delay()}));
  std::this_thread::sleep_for(10ms);
  // Waiting for any future drives this thread's inline workers, so another thread has to look.
  std::jthread{[&] { EXPECT_TRUE(is_as_expected()); }}.join();
  list = {};
  EXPECT_TRUE(succeeds(wait(b->worker.wait_counter(words.slice(0, 8), 1), 5s)));
  expect(some_bytes);
  EXPECT_TRUE(is_as_expected());
}

WEFT_IN_SCENES(InlineWorker, scenes({Route::shm_to_gpu, Route::shm_to_heap, Route::tcp_to_host}, {Level::block}));

}  // namespace
}  // namespace weft::test
