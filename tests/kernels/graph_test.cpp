// Kernel calls in CUDA graphs, and Weft's own work while one is being captured.
#include "channels/rig.hpp"
#include "kernels/runtime.hpp"

namespace weft::test {
namespace {

using Graphs = Rig;

TEST_P(Graphs, AreCapturedAmidTrafficAndReplayed) {
  constexpr std::size_t size = 40'000;
  prepare(size);
  const Region sent = gpu_region(*a, large_size);
  const Region received = gpu_region(*b, large_size);
  overwrite(sent.bytes(), pattern(large_size, 1));
  const Plan plan{{put(list, {data, 0, 0, size}, {tally}).on_channel(3), increment(list, {tally, 10}).on_channel(3)}};
  const Stream stream;
  DeviceList made_meanwhile;

  const Graph graph{stream, [&] {
                      enqueue(stream, shape(), plan.script());
                      // These are the workers' first copies, so they also allocate and load what they need for that.
                      for (const std::size_t length : small_and_large) {
                        Future<Message> message = b->worker.receive(Tag{1}, received.slice(0, length));
                        EXPECT_TRUE(succeeds(a->peer.send(Tag{1}, sent.slice(0, length))));
                        EXPECT_TRUE(succeeds(message));
                      }
                      EXPECT_TRUE(succeeds(a->peer.fetch_add(a->import(words).slice(8, 8), 1)));
                      made_meanwhile = list_to(a->import(target));
                    }};
  EXPECT_TRUE(holds(download(received.bytes()), 1));
  EXPECT_TRUE(has_arrived(0));

  for (std::uint64_t replay = 1; replay <= 4; ++replay) {
    overwrite(source.bytes(), pattern(size, replay));
    graph.launch(stream);
    stream.synchronize();
    ASSERT_TRUE(plan.went_well(replay));
    EXPECT_TRUE(succeeds(list.flush()));
    EXPECT_TRUE(holds(download(target.bytes()), replay));
    EXPECT_EQ(word_at(words), 11 * replay);
  }
}

WEFT_IN_SCENES(Graphs, some_scenes());

using ConcurrentGrids = Rig;

TEST_P(ConcurrentGrids, KeepTheirArrivalsApartInStreamsAndInGraphs) {
  prepare(64);
  constexpr std::uint32_t rounds = 2000;
  const Plan first{{increment(list, {tally, 1, 0})}, rounds};
  const Plan second{{increment(list, {tally, 1, 8})}, rounds};
  const Stream one, another;
  const auto start_first = [&] { enqueue(one, shape(), first.script()); };
  const auto start_second = [&] { enqueue(another, {Level::grid, 7, 32}, second.script()); };
  const auto expect_runs = [&](std::uint64_t runs) {
    one.synchronize();
    another.synchronize();
    EXPECT_TRUE(first.went_well(runs));
    EXPECT_TRUE(second.went_well(runs));
    EXPECT_EQ(word_at(words, 0), runs * rounds) << "in run " << runs;
    EXPECT_EQ(word_at(words, 1), runs * rounds) << "in run " << runs;
  };
  start_first();
  start_second();
  expect_runs(1);

  const Graph first_graph{one, start_first};
  const Graph second_graph{another, start_second};
  for (std::uint64_t runs = 2; runs <= 3 && !HasFailure(); ++runs) {
    first_graph.launch(one);
    second_graph.launch(another);
    expect_runs(runs);
  }
}

WEFT_IN_SCENES(ConcurrentGrids, scenes({Route::mapped}, {Level::grid}));

}  // namespace
}  // namespace weft::test
