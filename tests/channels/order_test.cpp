// Operations on one channel keep their order, a counter follows its data, and channels are independent.
#include "channels/rig.hpp"
#include "support/freeze.hpp"

#include <random>

namespace weft::test {
namespace {

class Order : public Rig {
 protected:
  static constexpr std::uint32_t channels = 3;

  /// In each round, puts through `element` of `first` and then through `list` to places that overlap. That element
  /// reaches the target from byte `first_starts` on. The channel ids differ, and all name one channel.
  void overwrite_in_turn(const DeviceList& first, std::uint64_t first_starts, std::uint32_t element = data) {
    const std::uint32_t rounds = scaled(150, 40);
    std::mt19937 random{1};
    std::array<std::vector<Job>, 2> jobs;
    for (std::uint32_t i = 0; i < 2 * rounds; ++i) {
      // Every pair leaves some bytes that no later one covers, so that each is checked.
      const std::uint64_t place = first_starts + i / 2 * 64UL;
      Part part{data, random() % 1000, place + random() % 16, i % 14 < 2 ? 20'000 : 24 + random() % 200};
      expect(part);
      if (i % 2 == 0) part = {element, part.local_offset, part.remote_offset - first_starts, part.size};
      jobs.at(i % 2).push_back({part, {}, i % 3 == 0 ? 0 : ~std::uint32_t{0} - channels * i});
    }
    EXPECT_TRUE(plays(shape(), {put(first).for_each(upload(jobs[0])), put(list).for_each(upload(jobs[1]))}, rounds));
    EXPECT_TRUE(succeeds(first.flush()));
    EXPECT_TRUE(has_arrived(0));
  }

  /// The kernel that puts also plays `b`: in its second block, or in a grid, in all of them.
  void read_in_kernel(Calls calls, const std::vector<Job>& wholes) {
    const Region answers = gpu_region(*a, 8);
    const DeviceCounters answered = must(make_device_counters(a->worker, answers));
    const DeviceList back = must(make_device_list(b->worker, std::array{Element{{}, b->import(answers)}}));
    const bool is_split = level() != Level::grid;
    for (Call& call : calls) call.in_block(is_split ? 0 : Step::every_block);
    for (Call call : Calls{wait_counter(counters, 0, 1).per_round(1), compare(source, target).for_each(upload(wholes)),
                           increment(back, {0}).no_delay()}) {
      calls.push_back(call.in_block(is_split ? 1 : Step::every_block));
    }
    calls.push_back(wait_counter(answered, 0, 1).per_round(1));
    EXPECT_TRUE(plays(shape(2), calls, wholes.size()));
    EXPECT_TRUE(succeeds(back.flush()));
  }

  void read_on_host(Calls calls, const std::vector<Job>& wholes) {
    calls.push_back(hold());
    Launch launch{shape(), calls, static_cast<std::uint32_t>(wholes.size())};
    for (std::uint64_t round = 0; round < wholes.size() && !HasFailure(); ++round) {
      EXPECT_TRUE(succeeds(wait(b->worker.wait_counter(words.slice(0, 8), round + 1), 5s))) << "round " << round;
      const Part& part = wholes[round].part;
      EXPECT_TRUE(holds(target.bytes().first(part.size), source_seed, part.local_offset)) << "round " << round;
      catch_up(b->worker);
      launch.let_go();
    }
    EXPECT_TRUE(launch.finish());
  }
};

TEST_P(Order, TheLastPutOnAChannelWinsAcrossLists) {
  prepare(64 * KiB, smallest_queues().set("channels", channels));
  overwrite_in_turn(list_to(a->import(target)), 0);
}

TEST_P(Order, WhoeverSeesTheCounterSeesTheDataBeforeIt) {
  const std::uint64_t half = level() == Level::thread ? 1000 : scaled(40'000, 17'000);
  prepare(2 * half + 4 * KiB);
  const DeviceList second = list_to(a->import(target));
  std::vector<Job> heads, tails, wholes;
  for (std::uint32_t round = 0; round < scaled(100, 20); ++round) {
    const std::uint64_t from = round * 24UL + round % 2;
    heads.push_back({{data, from, 0, half}, {}, round});
    tails.push_back({{data, from + half, half, half}, {tally}, round});
    wholes.push_back({{data, from, 0, 2 * half}});
  }
  const Calls puts{put(second).for_each(upload(heads)), put(list).for_each(upload(tails))};
  ends_in_gpu(route()) ? read_in_kernel(puts, wholes) : read_on_host(puts, wholes);
  expect(wholes.back().part);
  EXPECT_TRUE(has_arrived(wholes.size()));
}

TEST_P(Order, TheSourceMayBeChangedAfterTheCall) {
  const Part part{data, 0, 0, 50'000};
  prepare(part.size);
  Calls calls{put(list, part, {tally}).with_request(), wipe(source).in_block(0)};
  // A block of a grid returns while others are still at work.
  if (level() == Level::grid) calls.insert(calls.begin() + 1, wait_request(list));
  EXPECT_TRUE(plays(shape(), calls));
  expect(part);
  EXPECT_TRUE(has_arrived(1));
  EXPECT_TRUE(untouched(download(source.bytes())));
}

WEFT_WAITING_IN_SCENES(Order, scenes(every_route));

using ConcurrentRoutes = Order;

TEST_P(ConcurrentRoutes, AMappedPutDoesNotOvertakeAQueuedOne) {
  prepare(64 * KiB, {{"channels", std::to_string(channels)}});
  // A grid shares bytes out by their place behind a key, so there the two keys have to agree on it.
  const std::uint64_t start = level() == Level::grid ? 0 : 20'000;
  const Grant grant = target.grant(start, target.size() - start, Access::write);
  overwrite_in_turn(list_to(a->import(grant)), start);
}

TEST_P(ConcurrentRoutes, AMappedCounterDoesNotOvertakeQueuedData) {
  prepare(24'000);
  const Grant grant = target.grant();
  const DeviceList queued = list_to(a->import(grant));
  std::vector<Job> wholes(scaled(50, 10));
  for (std::size_t round = 0; round < wholes.size(); ++round) wholes[round].part = {data, round, 0, 20'000};
  read_in_kernel({put(queued).for_each(upload(wholes)), increment(list, {tally})}, wholes);
}

WEFT_IN_SCENES(ConcurrentRoutes, scenes({Route::mapped}));

/// The worker is inline, so all that a kernel posts is still in the queue when the kernel ends.
class Backlog : public Rig {
 protected:
  static constexpr std::uint64_t part_size = 5000;

  void SetUp() override {
    Rig::SetUp();
    if (!IsSkipped()) prepare(3 * part_size, {}, Mode::inline_progress);
  }

  void expect_delivered_by(const std::function<Future<void>()>& barrier) {
    Calls calls;
    for (std::uint32_t i = 0; i < 3; ++i) {
      const Part part{data, i, i * part_size, part_size};
      calls.push_back(put(list, part, {tally, i + 1, i * sizeof(std::uint64_t)}).on_channel(i / 2));
      expect(part);
    }
    ASSERT_TRUE(plays(shape(), calls));
    ASSERT_TRUE(succeeds(barrier()));
    Bytes counted = look_at(words);
    for (std::size_t i = 0; i < 3; ++i) EXPECT_EQ(load_word(counted, i * sizeof(std::uint64_t)), i + 1);
    EXPECT_TRUE(is_as_expected());
  }
};

TEST_P(Backlog, IsDeliveredByTheEndpointsFlush) {
  expect_delivered_by([&] { return a->peer.flush(); });
}

TEST_P(Backlog, IsDeliveredByTheEndpointsClose) {
  expect_delivered_by([&] { return a->peer.close(); });
}

WEFT_IN_SCENES(Backlog, scenes({Route::shm_to_gpu, Route::shm_to_host, Route::tcp_to_host}, {Level::block}));

using MixedCounters = Backlog;

TEST_P(MixedCounters, OneOnTheHostDoesNotOvertakeOneOnTheGpu) {
  const Region on_host = b->memory(Memory::heap, 8);
  catch_up(b->worker);
  list = list_of({{{}, a->import(on_host)}, {{}, a->import(words)}});
  for (std::uint64_t round = 1; round <= 20; ++round) {
    ASSERT_TRUE(plays(shape(), {increment(list, {tally}), increment(list, {0})}));
    Future<void> flushed = list.flush();
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (load_word(on_host.bytes()) != round && std::chrono::steady_clock::now() < deadline) a->worker.progress();
    ASSERT_EQ(word_at(words), round);
    ASSERT_EQ(load_word(on_host.bytes()), round);
    ASSERT_TRUE(succeeds(flushed));
    catch_up(b->worker);
  }
}

WEFT_IN_SCENES(MixedCounters, scenes({Route::shm_to_gpu, Route::tcp_to_gpu}, {Level::thread}));

using Independence = Rig;

TEST_P(Independence, APeerThatStandsStillHoldsUpOnlyItsOwnChannel) {
  const Part part{data, 0, 0, 300'000};
  prepare(part.size, smallest_queues());
  const auto [other, way_to_other] = add_side(route());
  const Region elsewhere = region_for(route(), other, part.size);
  catch_up(other.worker);
  list = list_of({{source, a->import(target)}, {{}, a->import(words)}, {source, a->import(elsewhere)}});

  Freeze frozen{b->worker};
  Launch launch{shape(2),
                {put(list, part, {tally}).with_request().in_block(0), rest(20ms).in_block(1),
                 put(list, {2, 0, 0, part.size}).on_channel(1).with_request().in_block(1), wait_request(list), mark()}};
  launch.await_mark();
  catch_up(other.worker);
  EXPECT_TRUE(holds(elsewhere.bytes(), source_seed));
  EXPECT_TRUE(untouched(target.bytes()));
  frozen.thaw();
  EXPECT_TRUE(launch.finish());
  expect(part);
  EXPECT_TRUE(has_arrived(1));
}

WEFT_IN_SCENES(Independence, scenes(served_routes, below_grid));

}  // namespace
}  // namespace weft::test
