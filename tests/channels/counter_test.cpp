// Reading, waiting for and resetting counters in a kernel.
#include "channels/rig.hpp"

#include <thread>

namespace weft::test {
namespace {

using KernelCounters = Rig;

TEST_P(KernelCounters, AreReadAwaitedAndReset) {
  prepare(64);
  constexpr std::uint64_t large = 0x8000'0001'0000'0000;
  const std::array<std::uint64_t, 4> values{11, large, 22, 33};
  machine::copy(words.data(), values.data(), sizeof values);
  counters = must(make_device_counters(b->worker, words.slice(8, 16)));
  EXPECT_EQ(counters.handle().size(), 2);
  EXPECT_TRUE(
      plays(shape(), {read_counter(counters, 0, large), read_counter(counters, 1, 22), wait_counter(counters, 0, large),
                      wait_counter(counters, 1, 21).within(0ns),
                      wait_counter(counters, 1, 23).within(0ns).gives(Status::timed_out), reset_counter(counters, 1)}));
  EXPECT_TRUE(plays(shape(), {read_counter(counters, 1, 0), read_counter(counters, 0, large)}));
  EXPECT_EQ(word_at(words, 0), 11);
  EXPECT_EQ(word_at(words, 3), 33);
}

TEST_P(KernelCounters, RefuseABadIndexAndAnEmptyHandle) {
  prepare(64);
  overwrite(words.bytes(), pattern(words.size(), 1));
  counters = must(make_device_counters(b->worker, words.slice(0, 16)));
  for (const auto& [chosen, index, status] : {std::tuple{counters, 2U, Status::bad_index},
                                              {counters, ~0U, Status::bad_index},
                                              {DeviceCounters{}, 0U, Status::invalid_argument}}) {
    EXPECT_TRUE(
        plays(shape(), {read_counter(chosen, index, 0).gives(status), wait_counter(chosen, index, 0).gives(status),
                        reset_counter(chosen, index).gives(status)}));
  }
  EXPECT_TRUE(holds(download(words.bytes()), 1));
}

TEST_P(KernelCounters, AWaitEndsAtItsLimitAndNoSooner) {
  prepare(64);
  const auto start = std::chrono::steady_clock::now();
  EXPECT_TRUE(plays(shape(), {wait_counter(counters, 0, 1).within(30ms).gives(Status::timed_out)}));
  EXPECT_GE(std::chrono::steady_clock::now() - start, 29ms);
  EXPECT_TRUE(plays(shape(), {increment(list, {tally}), wait_counter(counters, 0, 1)}));
}

WEFT_IN_SCENES(KernelCounters, scenes({Route::mapped}));

using ConcurrentHost = Rig;

TEST_P(ConcurrentHost, ItsPutAndSignalWakeAWaitingKernel) {
  constexpr std::size_t size = 50'000;
  prepare(size);
  const Bytes payload = pattern(size, source_seed);
  Launch launch{shape(), {mark(), wait_counter(counters, 1, 5), compare(source, target, {data, 0, 0, size})}};
  launch.await_mark();
  std::this_thread::sleep_for(2ms);
  EXPECT_TRUE(succeeds(a->peer.put(payload, a->import(target), Signal::add(a->import(words).slice(8, 8), 5),
                                   Completion::visible_at_target)));
  EXPECT_TRUE(launch.finish());
}

WEFT_IN_SCENES(ConcurrentHost, scenes(routes_to_gpu, {Level::warp, Level::grid}));

}  // namespace
}  // namespace weft::test
