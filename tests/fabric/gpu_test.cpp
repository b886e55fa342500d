// GPU memory as FI_HMEM, on the double and the simulated driver.
#include "fabric/support.hpp"
#include "gpu/support/allocation.hpp"
#include "gpu/support/cuda.hpp"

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

}  // namespace
}  // namespace weft::test
