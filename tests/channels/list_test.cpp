// Building lists and counters: which GPU they are for, and what is refused.
#include "channels/rig.hpp"

#include <thread>

namespace weft::test {
namespace {

using ::testing::HasSubstr;

using Lists = Rig;

TEST_P(Lists, TakeTheGpuOfTheirMemoryOrElseTheCurrentOne) {
  prepare(256, {{"channels", "5"}});
  EXPECT_EQ(list.gpu(), 0);
  EXPECT_EQ(list.handle().size(), 2);
  EXPECT_EQ(list.handle().channel_count(), 5);

  const std::vector<Element> only_a_key{{{}, a->import(words)}};
  const DeviceList of_counters = list_of(only_a_key);
  EXPECT_EQ(of_counters.gpu(), 0);
  EXPECT_TRUE(plays(shape(), {increment(of_counters, {0})}));
  EXPECT_TRUE(succeeds(of_counters.flush()));
  EXPECT_TRUE(has_arrived(1));

  std::jthread{[&] {  // A new thread has no current GPU, and building a list must not give it one.
    const Result<DeviceList> with_memory = wait(try_list({{source, a->import(target)}}));
    ASSERT_TRUE(succeeds(with_memory));
    EXPECT_EQ(with_memory->gpu(), 0);
    EXPECT_TRUE(fails(try_list(only_a_key), Errc::invalid_argument, "GPU"));
  }}
      .join();
}

TEST_P(Lists, RefuseABadElementAndNameIt) {
  prepare(256);
  const RemoteRegion remote = a->import(target);
  const auto after_a_good_one = [&](const Slice& local, const RemoteSlice& at_peer) {
    return try_list({{source, remote}, {local, at_peer}});
  };
  EXPECT_TRUE(fails(try_list({}), Errc::invalid_argument));
  EXPECT_TRUE(fails(after_a_good_one(source, {}), Errc::invalid_argument, "element 1"));
  EXPECT_TRUE(fails(after_a_good_one(source.slice(1, 256), remote), Errc::out_of_bounds, "element 1"));
  EXPECT_TRUE(fails(after_a_good_one(source, remote.slice(~std::size_t{0}, 2)), Errc::out_of_bounds, "element 1"));

  const Region on_host = a->memory(Memory::heap, 256);
  EXPECT_TRUE(fails(after_a_good_one(on_host, remote), Errc::invalid_argument, "element 1"));
  EXPECT_TRUE(fails(try_list({{on_host, remote}}), Errc::invalid_argument, "element 0"));

  const Region read_only = gpu_region(*b, 256, Access::read);
  EXPECT_TRUE(fails(after_a_good_one(source, a->import(read_only)), Errc::access_denied, "element 1"));

  const Region of_a_stranger = Context{}.allocate(256);
  EXPECT_TRUE(fails(after_a_good_one(source, a->import(of_a_stranger)), Errc::wrong_peer, "element 1"));

  const Region freed = a->context.register_memory(GpuMemory{256}.bytes());
  EXPECT_TRUE(fails(after_a_good_one(freed, remote), Errc::invalid_argument, "freed"));

  EXPECT_TRUE(has_arrived(0));
}

TEST_P(Lists, RefuseMemoryOnTwoGpus) {
  if (machine::gpu_count() < 2) GTEST_SKIP() << "there is only one GPU";
  const GpuMemory memory{256, 1};
  prepare(256);
  const Region on_second = a->context.register_memory(memory.bytes());
  EXPECT_TRUE(fails(try_list({{source, a->import(target)}, {on_second, a->import(target)}}), Errc::mixed_memory));
  EXPECT_EQ(list_of({{on_second, a->import(target)}}).gpu(), 1);
}

TEST_P(Lists, QueueWhatGoesThroughAGrant) {
  prepare(256);
  const Grant grant = target.grant(64, 128, Access::write);
  list = list_to(a->import(grant));
  EXPECT_THAT(list.explain(), HasSubstr("queued"));
  EXPECT_TRUE(plays(
      shape(), {put(list, {data, 0, 1, 128}).gives(Status::out_of_bounds), put(list, {data, 3, 0, 128}, {tally})}));
  expect({data, 3, 64, 128});
  EXPECT_TRUE(has_arrived(1));
}

TEST_P(Lists, KeepTheirEndpointOpen) {
  prepare(256);
  a->peer = {};
  catch_up(a->worker);
  EXPECT_TRUE(plays(shape(), {rest(20ms), put(list, {data, 0, 0, 256}, {tally})}));
  expect({data, 0, 0, 256});
  EXPECT_TRUE(has_arrived(1));
}

TEST_P(Lists, MayComeAndGoWhileTheirPostsAreOnTheWay) {
  const std::uint32_t count = 60;
  prepare(std::size_t{count} * 100);
  const RemoteRegion remote = a->import(target);
  for (std::size_t i = 0; i < count; ++i) {
    // Each has its own slice, so a record that went through a later list would land in the wrong place.
    const DeviceList passing = list_to(remote.slice(i * 100, 100));
    ASSERT_TRUE(plays(shape(), {put(passing, {data, i, 0, 90}, {tally}).on_channel(i)}));
    expect({data, i, i * 100, 90});
  }
  EXPECT_TRUE(succeeds(b->worker.wait_counter(words.slice(0, 8), count)));
  EXPECT_TRUE(has_arrived(count));
}

WEFT_IN_SCENES(Lists, scenes({Route::mapped, Route::tcp_to_host}, {Level::block}));

using OwnKeys = Rig;

TEST_P(OwnKeys, NeedNoEndpoint) {
  prepare_alone(40'000);
  target = gpu_region(*a, source.size());
  words = gpu_region(*a, 8);
  list = list_to(a->import(target));
  counters = must(make_device_counters(a->worker, words));
  const Part part{data, 5, 9, 39'000};
  EXPECT_TRUE(plays(shape(), {put(list, part, {tally}), wait_counter(counters, 0, 1), compare(source, target, part)}));
  expect(part);
  EXPECT_TRUE(has_arrived(1));
}

WEFT_IN_SCENES(OwnKeys, scenes({Route::mapped}));

using BadCounters = Rig;

TEST_P(BadCounters, AreRefused) {
  prepare(256);
  const Region on_host = b->memory(Memory::heap, 64);
  const Region freed = b->context.register_memory(GpuMemory{64}.bytes());
  EXPECT_TRUE(fails(make_device_counters(b->worker, {}), Errc::invalid_argument));
  EXPECT_TRUE(fails(make_device_counters(b->worker, on_host), Errc::invalid_argument));
  EXPECT_TRUE(fails(make_device_counters(b->worker, freed), Errc::invalid_argument, "freed"));
  EXPECT_TRUE(fails(make_device_counters(b->worker, words.slice(4, 8)), Errc::misaligned));
  EXPECT_TRUE(fails(make_device_counters(b->worker, words.slice(8, words.size())), Errc::out_of_bounds));
}

WEFT_IN_SCENES(BadCounters, scenes({Route::mapped}, {Level::thread}));

}  // namespace
}  // namespace weft::test
