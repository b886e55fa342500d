// Memory on two GPUs of one host.
#include "gpu/support/gpu_pair.hpp"

namespace weft::test {
namespace {

class TwoGpus : public GpuPair {
 protected:
  void SetUp() override {
    if (gpu_count() == 1) GTEST_SKIP() << "this machine has one GPU";
    GpuPair::SetUp();
  }

  static bool can_reach_each_other() {
    int supported = 0;
    WEFT_CUDA_CALL(cuDeviceGetP2PAttribute, &supported, CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED, 0, 1);
    return supported != 0;
  }
};

TEST_P(TwoGpus, ListsMoveBetweenThemAndWithinTheSecond) {
  for (const auto& [near_gpu, far_gpu] : {std::pair{0, 1}, {1, 0}, {1, 1}}) {
    SCOPED_TRACE(::testing::Message{} << "GPU " << near_gpu << " here and " << far_gpu << " there");
    const std::pair gpus{near_gpu, far_gpu};
    for_each_way(std::array{gpu_to_gpu}, [&](Verb verb, Pairing pairing) {
      const bool is_cut_off = gpus.first != gpus.second && !can_reach_each_other();
      expect_arrival(prepare(verb, pairing, scattered(10, {7, 40'000}), gpus.first, gpus.second), {},
                     is_cut_off ? "staged" : "");
    });
  }
}

TEST_P(TwoGpus, VirtualAndPoolMemoryMoveThoughOnlyTheirOwnGpuWasGivenAccess) {
  const std::array pairings{
      Pairing{Kind::virtual_private, Kind::virtual_shared}, Pairing{Kind::pool_private, Kind::pool_shared},
      Pairing{Kind::virtual_private, Kind::virtual_private}, Pairing{Kind::gpu, Kind::pool_private}};
  for_each_way(pairings, [&](Verb verb, Pairing pairing) {
    expect_arrival(prepare(verb, pairing, scattered(10, {7, 400'000}), 0, 1), {},
                   can_reach_each_other() ? "" : "staged");
  });
}

TEST_P(TwoGpus, KernelsReachTheCountersOfAGpuThatIsHiddenFromTheirProcess) {
  if (!is_simulated() || !is_apart()) GTEST_SKIP() << "it takes the simulated driver, and two processes";
  const std::array elements{Element{(*here)[near->make(Kind::gpu, 8)].region(), import(far->make(Kind::gpu, 8, 0, 1))}};
  hide_second_gpu(true);
  const Result<DeviceList> list = wait(make_device_list(here->worker, elements));
  hide_second_gpu(false);
  EXPECT_THAT(list.value().explain(), ::testing::HasSubstr("mapped, so kernels write them"));
}

TEST_P(TwoGpus, OneAllocationIsReachedFromBoth) {
  const RemoteRegion remote = import(far->make(Kind::gpu, 5000, 1));
  for (const int gpu : {0, 1}) {
    const Block local = near->make(Kind::gpu, 5000, 0, gpu);
    const Region& region = (*here)[local].region();
    const std::array list{Element{region.slice(3000, 2000), remote.slice(3000, 2000)},
                          Element{region.slice(0, 3000), remote.slice(0, 3000)}};
    ASSERT_TRUE(succeeds(here->peer.read(list))) << gpu;
    EXPECT_TRUE(holds(near->contents(local), 1)) << gpu;
  }
}

TEST_P(TwoGpus, MessagesAndAtomicsReachTheSecond) {
  for (const std::size_t size : {small_size, 200 * KiB}) {
    const Block source = near->make(Kind::gpu, size, 1, 0), target = far->make(Kind::gpu, size, 0, 1);
    const Started receive =
        far->start([=](Party& party) { return party.worker.receive(Tag{1}, party[target].span()); });
    must(here->peer.send(Tag{1}, (*here)[source].span()));
    EXPECT_EQ(outcome(receive).value(), size);
    EXPECT_TRUE(holds(far->contents(target), 1));
  }
  const Block counter = far->make(Kind::gpu, 8, 0, 1);
  EXPECT_EQ(must(here->peer.fetch_add(import(counter), 5)), 0U);
  EXPECT_EQ(far->word(counter), 5U);
}

TEST_P(TwoGpus, OneSideOfAListCannotBeOnBoth) {
  const RemoteRegion remote = import(far->make(Kind::gpu, 128));
  const std::array list{Element{(*here)[near->make(Kind::gpu, 64, 1, 0)].region(), remote.slice(0, 64)},
                        Element{(*here)[near->make(Kind::gpu, 64, 1, 1)].region(), remote.slice(64, 64)}};
  EXPECT_TRUE(fails(here->peer.put(list), Errc::mixed_memory, "element 1"));
  expect_still_working();
}

WEFT_ON_ROUTES(TwoGpus, (std::vector<Route>{{"shm,cuda_ipc", Mode::inline_progress, Place::same_process},
                                            {"shm,cuda_ipc", Mode::threaded, Place::other_process},
                                            {"tcp", Mode::threaded, Place::same_process}}));

}  // namespace
}  // namespace weft::test
