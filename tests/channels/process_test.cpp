// Peers in other processes: one whose GPU memory is mapped, and one that dies.
#include "channels/rig.hpp"
#include "processes/party.hpp"

namespace weft::test {
namespace {

constexpr Part lent_part{0, 5, 67, 100'000};
constexpr std::size_t lent_size = 101'000;

/// Lends its memory, whose first word is the counter, and checks or frees it when told to.
constexpr auto lend_memory = [](const Channel& parent) {
  const auto route = hear_choice<Route>(parent);
  std::optional<GpuMemory> memory;
  if (ends_in_gpu(route)) {
    ASSERT_EQ(machine::start(), std::nullopt);
    memory.emplace(lent_size);
  }
  Visitor self{parent};
  const Region region = memory ? self.context.register_memory(memory->bytes()) : self.memory(Memory::heap, lent_size);
  tell_key(parent, self, region.key());
  while (const std::optional<std::string> command = parent.next_command()) {
    if (*command == "free") {
      memory.reset();
      parent.tell("freed");
      continue;
    }
    const std::uint64_t count = std::stoull(*command);
    EXPECT_EQ(must(self.worker.wait_counter(region.slice(0, 8), count)), count);
    const Bytes content = memory ? download(region.bytes()) : Bytes{region.bytes().begin(), region.bytes().end()};
    const std::span bytes{content};
    EXPECT_TRUE(untouched(bytes.subspan(8, lent_part.remote_offset - 8)));
    EXPECT_TRUE(
        holds(bytes.subspan(lent_part.remote_offset, lent_part.size), source_seed, lent_part.local_offset + count));
    EXPECT_TRUE(untouched(bytes.subspan(lent_part.remote_offset + lent_part.size)));
    catch_up(self.worker);
    parent.tell("checked");
  }
};

class OtherProcess : public Rig {
 protected:
  void meet(const Child& child) {
    tell_choice(child, route());
    prepare_alone(lent_size);
    const Listener& listener = listeners.emplace_back(a->worker.listen());
    tell_settings(child, {{"transports", transports_of(route())}});
    child.tell(listener.address());
    a->peer = must(listener.accept());
    const RemoteRegion remote = hear_key(child, *a);
    list = list_of({{source, remote}, {{}, remote.slice(0, 8)}});
    EXPECT_THAT(list.explain(), ::testing::HasSubstr(route() == Route::mapped ? "mapped" : "queued"));
  }
};

using QueuedProcess = OtherProcess;

TEST_P(QueuedProcess, KilledAfterThePutsArrivedDoesNotFailTheFlush) {
  Child child{lend_memory};
  meet(child);
  words = gpu_region(*a, 8);
  counters = must(make_device_counters(a->worker, words));
  ASSERT_TRUE(plays(shape(), {put(list, lent_part, {tally}).with_request(), wait_request(list)}));
  child.kill();
  ASSERT_TRUE(plays(shape(), {wait_counter(counters, 0, 1).gives(Status::peer_lost)}));
  EXPECT_TRUE(succeeds(list.flush()));
}

WEFT_IN_SCENES(QueuedProcess, scenes(served_routes, {Level::block}));

using MappedProcess = OtherProcess;

TEST_P(MappedProcess, ThatFreesItsMemoryButKeepsTheRegionEndsThePuts) {
  Child child{lend_memory};
  meet(child);
  constexpr Part part{data, 0, 8, 2000};
  ASSERT_TRUE(plays(shape(), {put(list, part)}));
  child.tell("free");
  child.await("freed");
  EXPECT_TRUE(plays(shape(), {put(list, part).until(Status::stale_key), rest(1ms)}, 5000));
  EXPECT_TRUE(fails(list.flush(), Errc::stale_key, "freed"));
  list = {};
}

WEFT_IN_SCENES(MappedProcess, scenes({Route::mapped}, {Level::block}));

TEST_P(OtherProcess, SeesTheDataWithTheCounterAtEveryLevel) {
  Child child{lend_memory};
  meet(child);
  std::uint64_t count = 0;
  for (const Scene& scene : scenes({route()})) {
    const Shape one_team{scene.level, scene.level == Level::grid ? 3U : 1U,
                         scene.level == Level::thread ? 1 : scaled(32, 2)};
    ++count;
    ASSERT_TRUE(
        plays(one_team,
              {put(list, {data, lent_part.local_offset + count, lent_part.remote_offset, lent_part.size}, {tally})}));
    child.tell(std::to_string(count));
    child.await("checked");
  }
  EXPECT_TRUE(succeeds(list.flush()));
  list = {};
}

TEST_P(OtherProcess, KilledEndsTheKernelsThatWaitAndPut) {
  Child child{lend_memory};
  meet(child);
  words = gpu_region(*a, 8);
  counters = must(make_device_counters(a->worker, words));
  Launch launch{shape(2),
                {wait_counter(counters, 0, 1).in_block(1).until(Status::peer_lost),
                 put(list, {data, 0, 8, 2000}, {tally}).until(Status::peer_lost), mark(), rest(500us)},
                10'000};
  launch.await_mark();
  child.kill();
  EXPECT_TRUE(launch.finish());
  EXPECT_TRUE(plays(shape(), {put(list, lent_part).gives(Status::peer_lost)}));
  EXPECT_TRUE(holds(download(source.bytes()), source_seed));
}

WEFT_IN_SCENES(OtherProcess, scenes({Route::tcp_to_host, Route::shm_to_heap, Route::mapped}, {Level::block}));

}  // namespace
}  // namespace weft::test
