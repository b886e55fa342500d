// GPU memory as FI_HMEM, on the double and the simulated driver.
#include "engine/support/text.hpp"
#include "fabric/support.hpp"
#include "gpu/support/allocation.hpp"
#include "gpu/support/cuda.hpp"
#include "transports/scratch_sysfs.hpp"

namespace weft::test {
namespace {

using FabricGpu = CardPair;
WEFT_ON_LINKS(FabricGpu, links("fabric"));

TEST_P(FabricGpu, TheCardMovesGpuMemoryInPlace) {
  if (!why_no_gpu().empty() || !is_simulated()) GTEST_SKIP() << "this needs the simulated driver";
  for (const auto& [here, there] :
       {std::pair{Kind::gpu, Kind::gpu_sub_range}, {Kind::heap, Kind::gpu}, {Kind::gpu, Kind::heap}}) {
    Allocation local{a->context, here, large_size, 0}, remote{b->context, there, large_size, 0};
    const RemoteRegion key = a->import(remote.region());
    const std::uint64_t before = count_of_double("simulated_libfabric_gpu_bytes");
    local.assign(pattern(large_size, 1));
    must(a->peer.put(local.region(), key, Signal::note(1)));
    must(b->worker.next_note());
    EXPECT_TRUE(holds(remote.contents(), 1));
    remote.assign(pattern(large_size, 2));
    must(a->peer.read(local.region(), key));
    EXPECT_TRUE(holds(local.contents(), 2));
    local.assign(pattern(large_size, 3));
    Future<void> sent = a->peer.send(Tag{1}, local.region());
    must(b->peer.receive(Tag{1}, remote.region()));
    must(sent);
    EXPECT_TRUE(holds(remote.contents(), 3));
    EXPECT_GE(count_of_double("simulated_libfabric_gpu_bytes"), before + 3 * large_size);
  }
  EXPECT_EQ(a->peer.metrics().fallbacks, 0U) << a->peer.explain();
}

/// Two NUMA nodes, each with a switch that has a card and a GPU.
class FabricGpus : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!provider_is("efa") || !why_no_gpu().empty() || !is_simulated()) GTEST_SKIP() << "this needs both doubles";
    for (const int number : {0, 1}) {
      const std::string below =
          detail::concat("pci0000:1", number, "/0000:1", number, ":00.0/0000:2", number, ":00.0/0000:3", number);
      const std::string gpu = number == 0 ? "0000:fa:00.0" : "0000:fb:00.0";
      sysfs.add_pci(detail::concat(below, ":00.0/0fab:0", number, ":00.0"), number);
      sysfs.add_pci(detail::concat(below, ":01.0/", gpu), number);
      sysfs.link("bus/pci/drivers/nvidia/" + gpu, detail::concat(below, ":01.0/", gpu));
    }
    launcher.emplace_back("true");
    if (const auto failure = failure_of(launcher)) GTEST_SKIP() << *failure;
    launcher.pop_back();
  }

  ScratchSysfs sysfs;
  std::vector<std::string> launcher{
      "unshare",   "--user", "--map-root-user", "--mount", "sh", "-c", "mount --bind \"$0\" /sys && exec \"$@\"",
      sysfs.path()};
};

TEST_F(FabricGpus, TheListOfTransportsNamesTheCardsThatEachMemoryTakes) {
  const auto role = [](const Channel& /*parent*/) {
    const auto listing = [](const Settings& settings) {
      const std::vector<TransportInfo> rows = Context{settings}.transports();
      return std::ranges::find(rows, "fabric", &TransportInfo::name)->details;
    };
    EXPECT_THAT(listing({}),
                ::testing::ElementsAre(
                    "efa0: provider efa, takes GPU memory", "efa1: provider efa, takes GPU memory",
                    "this process's memory on NUMA node 0 uses efa0 (on its NUMA node); the others are spares",
                    "this process's memory on NUMA node 1 uses efa1 (on its NUMA node); the others are spares",
                    "GPU 0 uses efa0 (behind its PCIe switches); the others are spares",
                    "GPU 1 uses efa1 (behind its PCIe switches); the others are spares"));
    EXPECT_THAT(listing({{"max_rails", "2"}}),
                ::testing::IsSupersetOf({"this process's memory on NUMA node 1 uses efa1, efa0 (on its NUMA node)",
                                         "GPU 1 uses efa1 (behind its PCIe switches); the others are spares"}));
    EXPECT_THAT(listing({{"net_devices", "efa0"}}),
                ::testing::IsSupersetOf({"efa1: provider efa, takes GPU memory, left out by WEFT_NET_DEVICES",
                                         "GPU 1 uses efa0 (no card is known to be on its NUMA node)"}));
  };
  sysfs.write("class/infiniband/efa0/node_type", "");
  const Child child{role, launcher};
}

TEST_F(FabricGpus, EachEndOfATransferTakesTheCardBesideItsBuffer) {
  const auto role = [](const Channel& /*parent*/) {
    const Settings settings{{"transports", "fabric"}, {"packing", "never"}};
    Side near{settings, Mode::threaded}, far{settings, Mode::threaded};
    const Listener door = far.worker.listen();
    near.peer = must(near.worker.connect(door.address()));
    far.peer = must(door.accept());
    const auto registered = [] {
      return std::array{count_of_double("simulated_libfabric_gpu_registrations_0"),
                        count_of_double("simulated_libfabric_gpu_registrations_1")};
    };
    std::deque<Allocation> all;  // The key of one that has ended would make a later one register twice.
    for (const auto& [here, there] : {std::pair{1, 0}, {1, 1}, {0, 1}, {0, 0}}) {
      SCOPED_TRACE(::testing::Message() << "GPU " << here << " to GPU " << there);
      Allocation& local = all.emplace_back(near.context, Kind::gpu, large_size, here);
      Allocation& remote = all.emplace_back(far.context, Kind::gpu, large_size, there);
      local.assign(pattern(large_size, 1));
      auto wanted = registered();
      for (const int gpu : {here, there}) ++wanted.at(static_cast<std::size_t>(gpu));
      must(near.peer.put(local.region(), near.import(remote.region()), Signal::note(1)));
      must(far.worker.next_note());
      EXPECT_TRUE(holds(remote.contents(), 1));
      EXPECT_EQ(registered(), wanted);
    }
    EXPECT_EQ(near.peer.metrics().fallbacks, 0U) << near.peer.explain();
  };
  const Child child{role, launcher};
}

}  // namespace
}  // namespace weft::test
