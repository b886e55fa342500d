// Many teams, many calls, many blocks and many peers at once.
#include "channels/rig.hpp"

#include <random>

namespace weft::test {
namespace {

class Crowds : public Rig {
 protected:
  /// Each team puts to places of its own, with a counter, on channels with any id. The queues are always full.
  void put_from_all(const Shape& crowd, std::uint32_t rounds, std::uint32_t largest) {
    const std::array<std::uint32_t, 4> teams{crowd.blocks * crowd.threads, crowd.blocks * ((crowd.threads + 31) / 32),
                                             crowd.blocks, 1};
    std::vector<Job> jobs(std::size_t{teams.at(static_cast<std::size_t>(crowd.level))} * rounds);
    std::mt19937 random{2};
    std::uint64_t end = 0;
    std::uint64_t sum = 0;
    for (Job& job : jobs) {
      const std::uint64_t size = random() % (random() % 8 == 0 ? largest : 100);
      // Amounts that differ keep a lost addition and a repeated one from making up for each other.
      const Counter counter = random() % 4 == 0 ? Counter{tally, random()} : Counter{};
      job = {{data, random() % 512, end, size}, counter, static_cast<std::uint32_t>(random())};
      end += size + random() % 3;
      sum += counter.element == tally ? counter.amount : 0;
    }
    prepare(end + largest + 512, smallest_queues().set("channels", 3));
    EXPECT_TRUE(plays(crowd, {put(list).for_each(upload(jobs), rounds)}, rounds));
    for (const Job& job : jobs) expect(job.part);
    EXPECT_TRUE(has_arrived(sum));
  }
};

TEST_P(Crowds, AFullQueueHoldsThemUpAndLosesNothing) {
  // On a GPU, each block ends in a partial warp.
  const Shape crowd{level(), scaled(8, 3), scaled(70, 2)};
  const std::array<std::uint32_t, 4> rounds{scaled(6, 120), 100, scaled(300, 200), scaled(1500, 500)};
  put_from_all(crowd, rounds.at(static_cast<std::size_t>(level())), 20'000);
}

WEFT_WAITING_IN_SCENES(Crowds, scenes(every_route));

using Oversize = Crowds;

TEST_P(Oversize, AGridNeedNotFitOnTheGpu) {
  const std::uint32_t threads = level() == Level::thread ? 2 : scaled(40, 2);
  const Shape crowd{level(), 2 * machine::resident_blocks(level(), threads) + 3, threads};
  if (level() == Level::grid) {
    put_from_all(crowd, 40, scaled(2 * MiB, 300 * KiB));
  } else {
    put_from_all(crowd, 1, 200);
  }
}

WEFT_IN_SCENES(Oversize, scenes({Route::mapped, Route::tcp_to_host}));

using Grids = Rig;

TEST_P(Grids, SignalOnceForEachOfThousandsOfCalls) {
  prepare(64);
  constexpr std::uint32_t rounds = 1300;
  for (int launch = 0; launch < 2; ++launch)
    EXPECT_TRUE(plays(shape(), {increment(list, {tally}), increment(list, {tally, 1 << 20}).with_request()}, rounds));
  EXPECT_TRUE(has_arrived(2UL * rounds * (1 + (1 << 20))));
}

WEFT_IN_SCENES(Grids, scenes({Route::mapped, Route::shm_to_host}, {Level::grid}));

using ConcurrentPeers = Rig;

TEST_P(ConcurrentPeers, OneCallReachesThemAllByTheirOwnRoutes) {
  constexpr std::size_t size = 20'000;
  prepare_alone(size + 8, {{"transports", "shm,tcp,cuda_ipc"}});
  std::vector<Endpoint> endpoints;
  std::vector<Region> regions;
  std::vector<Element> data_elements, counter_elements;
  std::vector<Job> signals;
  for (const Route by : every_route) {
    const auto [side, way_to_it] = add_side(by);
    endpoints.push_back(way_to_it);
    const auto peer = static_cast<std::uint32_t>(regions.size());
    const RemoteRegion remote = a->import(regions.emplace_back(region_for(by, side, 8 + size)));
    catch_up(side.worker);
    data_elements.emplace_back(source.slice(peer, size), remote.slice(8, size));
    counter_elements.emplace_back(Slice{}, remote.slice(0, 8));
    signals.push_back({{}, {peer, peer + 1}});
  }
  list = list_of(data_elements);
  const DeviceList signalling = list_of(counter_elements);
  EXPECT_THAT(list.explain(), AllOf(::testing::HasSubstr("mapped"), ::testing::HasSubstr("queued")));

  EXPECT_TRUE(plays(shape(), {put_all(list).with_request(), wait_request(list)}));
  EXPECT_TRUE(plays(shape(), {increment(signalling, {}).for_each(upload(signals))}, signals.size()));
  EXPECT_TRUE(succeeds(signalling.flush()));
  for (const Side& side : sides) catch_up(side.worker);
  for (std::size_t peer = 0; peer < regions.size(); ++peer) {
    EXPECT_TRUE(holds(download(regions[peer].bytes().subspan(8)), source_seed, peer)) << "peer " << peer;
    EXPECT_EQ(word_at(regions[peer]), peer + 1) << "peer " << peer;
  }
}

WEFT_IN_SCENES(ConcurrentPeers, scenes({Route::mapped}));

}  // namespace
}  // namespace weft::test
