// The kinds of memory that CUDA offers: mapped where that is possible, staged where not, and never stale.
#include <weft/cuda.hpp>

#include "gpu/support/gpu_pair.hpp"

#include <set>

namespace weft::test {
namespace {

/// Pieces at the start and the end, and one across the boundary between two physical allocations.
const Layout across_granules{
    {7, 3, 1000}, {2 * MiB - 40'001, 2 * MiB - 30'000, 90'000}, {2 * MiB + 70'000, 2 * MiB + 80'000, 9}};

class GpuKinds : public GpuPair {
 protected:
  void expect_usable(Kind kind) {
    for_each_way(std::array{Pairing{Kind::gpu, kind}, Pairing{kind, Kind::gpu}},
                 [&](Verb verb, Pairing pairing) { expect_arrival(prepare(verb, pairing, across_granules)); });
    for (const std::size_t size : {small_size, 2 * MiB + 5}) expect_message(*near, *far, {kind, kind}, size);
  }
};

TEST_P(GpuKinds, PartOfALargerAllocationMoves) { expect_usable(Kind::gpu_sub_range); }
TEST_P(GpuKinds, ExportableVirtualMemoryMoves) { expect_usable(Kind::virtual_shared); }
TEST_P(GpuKinds, PrivateVirtualMemoryMoves) { expect_usable(Kind::virtual_private); }
TEST_P(GpuKinds, AnExportablePoolsMemoryMoves) { expect_usable(Kind::pool_shared); }
TEST_P(GpuKinds, TheDefaultPoolsMemoryMoves) { expect_usable(Kind::pool_private); }

TEST_P(GpuKinds, PinnedAndManagedMemoryCountAsHostMemory) {
  for (const Kind kind : {Kind::pinned, Kind::managed}) {
    const Move move = prepare(Verb::put, {kind, kind}, scattered(4, {50'000}));
    ASSERT_TRUE(succeeds(start(move))) << kind;
    EXPECT_TRUE(arrived(move)) << kind;
    expect_message(*near, *far, {kind, kind}, 200 * KiB);
  }
  EXPECT_EQ(bytes_by("", "staged") + bytes_by("", "cuda_ipc"), 0U) << report();
  for_each_way(std::array{Pairing{Kind::pinned, Kind::gpu}, Pairing{Kind::gpu, Kind::managed}},
               [&](Verb verb, Pairing pairing) { expect_arrival(prepare(verb, pairing, scattered(4, {50'000}))); });
}

WEFT_ON_ROUTES(GpuKinds, main_routes());

using GpuMappings = GpuPair;

TEST_P(GpuMappings, MemoryThatNeitherSideCanMapIsAFallbackWithAReason) {
  if (!is_simulated()) GTEST_SKIP() << "only the simulated driver can be made to refuse a bounce buffer";
  for (const bool is_forbidden : {false, true}) {
    connect({{"fallback", is_forbidden ? "error" : "allow"}});
    for_each_way(std::array{Pairing{Kind::virtual_private, Kind::pool_private}}, [&](Verb verb, Pairing pairing) {
      const Move move = prepare(verb, pairing, one_block(100'000));
      refuse_virtual_memory(true);
      if (is_apart() && is_forbidden) {
        EXPECT_TRUE(fails(start(move), Errc::fallback_forbidden));
        EXPECT_TRUE(untouched(destination(move)));
      } else {
        expect_arrival(move, {}, is_apart() ? "staged" : "");
      }
      refuse_virtual_memory(false);
    });
    EXPECT_EQ(here->peer.metrics().fallbacks > 0, is_apart()) << report();
    if (is_apart()) {
      EXPECT_THAT(here->peer.explain(), ::testing::ContainsRegex("buffer of Weft.s own.*OUT_OF_MEMORY"));
    }
    expect_still_working();
  }
}

TEST_P(GpuMappings, TwoRegionsOfOneAllocationStayApart) {
  constexpr std::size_t size = 5001;
  const Block source = near->make(Kind::gpu, size, 1), whole = far->make(Kind::gpu, 4 * size);
  Layout written;
  for (const std::size_t offset : {size + 1, 3 * size}) {
    const Key key = far->run([=](Party& party) {
      return party.regions.emplace_back(party.context.register_memory(party[whole].span().subspan(offset, size))).key();
    });
    const RemoteRegion part = here->context.import_key(key);
    must(here->peer.put((*here)[source].span(), part, {}, Completion::visible_at_target));
    EXPECT_TRUE(fails(here->peer.put((*here)[source].span(), part.slice(1, size)), Errc::out_of_bounds));
    written.push_back({0, offset, size});
  }
  EXPECT_TRUE(equal(far->contents(whole), image_after(Verb::put, written, 1, whole.size)));
  EXPECT_EQ(used(here->peer.metrics(), "put", "cuda_ipc").bytes, 2 * size) << report();
}

TEST_P(GpuMappings, VirtualMemoryThatHasGrownIsMappedToItsNewEnd) {
  Move move = prepare(Verb::put, {Kind::gpu, Kind::virtual_shared}, {{0, 2 * MiB - 1064, 1000}});
  expect_arrival(move);
  far->run([block = move.remote](Party& party) { party[block].grow(); });
  move.remote.size *= 2;
  far->refill(move.remote, 0);
  move.key = import(move.remote);
  move.layout = {{0, 2 * MiB - 100, 600}, {600, 4 * MiB - 400, 400}};
  expect_arrival(move);
}

TEST_P(GpuMappings, ClosingOldMappingsLateLeavesTheNewOneAtTheirAddress) {
  constexpr std::size_t size = 300 * KiB;
  const Block local = near->make(Kind::gpu, size);
  const Block words = near->make(Kind::gpu, 8);
  // While this exists, no mapping is closed.
  DeviceCounters counters = must(make_device_counters(here->worker, (*here)[words].region()));
  Block block = far->make(Kind::gpu, size, 1);
  for (std::uint64_t round = 1; round <= 3; ++round) {
    must(here->peer.read((*here)[local].span(), import(block)));
    ASSERT_TRUE(holds(near->contents(local), round));
    far->discard(block);
    block = far->make(Kind::gpu, size, round + 1);
  }
  const RemoteRegion last = import(block);
  must(here->peer.read((*here)[local].span(), last));
  counters = {};
  for (std::uint64_t seed = 10; seed < 20; ++seed) {
    near->refill(local, seed);
    must(here->peer.put((*here)[local].span(), last, {}, Completion::visible_at_target));
    ASSERT_TRUE(holds(far->contents(block), seed));
  }
}

TEST_P(GpuMappings, NewMemoryAtAnOldAddressIsNeverStale) {
  constexpr std::size_t size = 300 * KiB;
  const Block local = near->make(Kind::gpu, size);
  const std::span<std::byte> bytes = (*here)[local].span();
  for (const Kind kind : {Kind::gpu, Kind::virtual_shared, Kind::pool_shared}) {
    std::set<CUdeviceptr> addresses;
    constexpr std::uint64_t rounds = 6;
    for (std::uint64_t round = 1; round <= rounds; ++round) {
      SCOPED_TRACE(::testing::Message{} << kind << ", round " << round);
      const Block block = far->make(kind, size, round);
      addresses.insert(far->run([=](Party& party) { return address_of(party[block].span().data()); }));
      // In the first rounds there is no region, whose release would tell Weft that the memory is going.
      const bool has_key = round > rounds / 2;
      const auto exchange = [&](Started there, Future<void> near_part) { must(near_part), outcome(there).value(); };
      if (has_key) {
        must(here->peer.read(bytes, import(block)));
      } else {
        exchange(far->start([=](Party& party) { return party.peer.send(Tag{1}, party[block].span()); }),
                 here->worker.receive(Tag{1}, bytes).then([](const Message&) {}));
      }
      ASSERT_TRUE(holds(near->contents(local), round));
      near->refill(local, 100 + round);
      if (has_key) {
        must(here->peer.put(bytes, import(block), {}, Completion::visible_at_target));
      } else {
        exchange(far->start([=](Party& party) { return party.worker.receive(Tag{1}, party[block].span()); }),
                 here->peer.send(Tag{1}, bytes));
      }
      ASSERT_TRUE(holds(far->contents(block), 100 + round));
      far->discard(block);
    }
    // A real driver usually gives the address again, but does not promise to.
    if (is_simulated()) {
      EXPECT_LT(addresses.size(), rounds) << kind;
    }
  }
}

WEFT_ON_ROUTES(GpuMappings, mapping_routes());

using GpuUnmapping = GpuPair;

TEST_P(GpuUnmapping, MemoryThatItsOwnerFreedIsGivenBackByThePeerToo) {
  constexpr std::size_t size = 16 * MiB, part = 100 * KiB;
  connect({{"rendezvous_protocol", "read"}});
  const std::span<std::byte> bytes = (*here)[near->make(Kind::gpu, part)].span();
  const Block released = far->make(Kind::gpu, size), virtual_memory = far->make(Kind::virtual_shared, size);
  const Block never_registered = far->make(Kind::gpu, size);
  for (const Block block : {released, virtual_memory}) {
    const RemoteRegion remote = import(block);
    for (std::size_t at = 0; at < size; at += 2 * MiB) must(here->peer.read(bytes, remote.slice(at, part)));
  }
  const Started send =
      far->start([=](Party& party) { return party.peer.send(Tag{1}, party[never_registered].span().first(part)); });
  must(here->worker.receive(Tag{1}, bytes));
  outcome(send).value();
  ASSERT_EQ(bytes_by("", "staged"), 0U) << report();

  const std::size_t before = free_gpu_memory();
  for (const Block block : {released, virtual_memory, never_registered}) far->discard(block);
  EXPECT_TRUE(eventually([&] {
    std::this_thread::sleep_for(2ms);
    return free_gpu_memory() >= before + 3 * size - size / 2;
  })) << "of three allocations of "
      << size << " bytes, " << static_cast<std::int64_t>(free_gpu_memory() - before) << " came back";
}

TEST_P(GpuUnmapping, PoolMemoryThatTwoWorkersHaveMappedStaysForTheOneThatIsLeft) {
  const Move move = prepare(Verb::put, {Kind::gpu, Kind::pool_shared}, one_block(100'000));
  expect_arrival(move);
  {
    const Worker second{here->context};
    const Endpoint peer = must(second.connect(far->run([](Party& party) { return party.listener.address(); })));
    must(peer.read((*here)[near->make(Kind::gpu, 64)].span(), move.key.slice(0, 64)));
    ASSERT_EQ(used(peer.metrics(), "read", "cuda_ipc").bytes, 64U);
  }
  expect_still_working();  // A new mapping waits until the old ones are closed.
  far->refill(move.remote, 0);
  expect_arrival(move);
}

TEST_P(GpuUnmapping, APeersPoolIsLetGoWithItsLastAllocation) {
  for (int i = 0; i < 3; ++i) expect_arrival(prepare(Verb::put, {Kind::gpu, Kind::pool_shared}, one_block(100'000)));
  if (is_simulated()) {
    EXPECT_EQ(imported_pools(), 1U);
  }
  connect();
  expect_still_working();
  if (is_simulated()) {
    EXPECT_EQ(imported_pools(), 0U);
  }
}

WEFT_ON_ROUTES(GpuUnmapping, (std::vector<Route>{{"shm,cuda_ipc", Mode::threaded, Place::other_process},
                                                 {"tcp,cuda_ipc", Mode::inline_progress, Place::other_process}}));

}  // namespace
}  // namespace weft::test
