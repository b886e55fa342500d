// Queues are served while the application leaves Weft no room on the GPU, or no way into the driver.
#include "channels/rig.hpp"
#include "kernels/runtime.hpp"

namespace weft::test {
namespace {

class ConcurrentFullGpu : public Rig {
 protected:
  static constexpr std::uint64_t piece = 72;

  /// Blocks of one warp take every place for a block, so not even the smallest kernel fits beside them.
  /// Each team puts its share of the target, with a counter.
  void prepare_to_fill() {
    full = {level(), machine::resident_blocks(level(), 32), 32};
    teams = level() == Level::grid ? 1 : full.blocks;
    const std::uint64_t size = 2 * piece * full.blocks;
    prepare(size, smallest_queues());
    std::vector<Job> jobs(teams);
    for (std::uint32_t team = 0; team < teams; ++team) {
      // With gaps, so that the pieces cannot be merged into one copy.
      jobs[team] = {{data, team, 2 * piece * team, teams == 1 ? size : piece}, {tally}, team};
      expect(jobs[team].part);
    }
    shares = upload(jobs);
  }

  Shape full;
  std::uint32_t teams = 0;
  const Job* shares = nullptr;
};

TEST_P(ConcurrentFullGpu, PostsAndGetsAnAnswerFromTheHostOfItsPeer) {
  prepare_to_fill();
  constexpr std::size_t size = 4000;
  const Region answer = gpu_region(*a, 8 + size);
  const DeviceCounters answered = must(make_device_counters(a->worker, answer.slice(0, 8)));
  const RemoteRegion remote = b->import(answer);
  const Bytes payload = pattern(size, source_seed);
  Calls calls{put(list).for_each(shares, 1), wait_counter(answered, 0, 1), compare(source, answer, {data, 0, 8, size})};
  if (ends_in_gpu(route())) calls.insert(calls.begin() + 1, {wait_counter(counters, 0, teams), mark()});

  Launch launch{full, calls};
  if (ends_in_gpu(route())) {
    launch.await_mark();
  } else {
    EXPECT_TRUE(succeeds(wait(b->worker.wait_counter(words.slice(0, 8), teams), 5s)));
  }
  EXPECT_TRUE(succeeds(b->peer.put(payload, remote.slice(8, size), Signal::add(remote.slice(0, 8), 1))));
  EXPECT_TRUE(launch.finish());
  EXPECT_TRUE(has_arrived(teams));
}

TEST_P(ConcurrentFullGpu, WaitsForItsRequests) {
  prepare_to_fill();
  EXPECT_TRUE(plays(full, {put(list).for_each(shares, 1).with_request(), wait_request(list)}));
  EXPECT_TRUE(has_arrived(teams));
}

WEFT_IN_SCENES(ConcurrentFullGpu, scenes({Route::tcp_to_host, Route::tcp_to_gpu}, {Level::block, Level::grid}));

using BlockedDriver = Rig;

TEST_P(BlockedDriver, ASynchronousCopyBehindTheKernelDoesNotStopItsQueue) {
  const Part part{data, 0, 0, 300'000};
  prepare(part.size, smallest_queues());
  const Plan plan{{mark(), hold(), put(list, part, {tally}).with_request(), wait_request(list)}};
  // The copy waits for the kernel, and meanwhile holds up the CUDA calls of all other threads.
  std::future<Bytes> copied = std::async(std::launch::async, [&] {
    enqueue(nullptr, shape(), plan.script());
    return download(source.bytes());
  });
  plan.await_mark();
  EXPECT_EQ(copied.wait_for(30ms), std::future_status::timeout);
  plan.let_go();
  EXPECT_TRUE(holds(copied.get(), source_seed));
  EXPECT_TRUE(plan.went_well());
  expect(part);
  EXPECT_TRUE(has_arrived(1));
}

WEFT_IN_SCENES(BlockedDriver, scenes({Route::shm_to_host, Route::shm_to_heap, Route::tcp_to_host}, {Level::block}));

}  // namespace
}  // namespace weft::test
