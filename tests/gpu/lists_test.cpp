// Puts and reads of one block and of lists, with GPU memory on either side or both.
#include "gpu/support/gpu_pair.hpp"

namespace weft::test {
namespace {

using ::testing::HasSubstr;

using GpuTransferRoutes = GpuPair;

TEST_P(GpuTransferRoutes, OneBlockMovesFromABarePointerInEveryPairing) {
  for_each_way(all_pairings, [&](Verb verb, Pairing pairing) {
    for (const std::size_t size : {std::size_t{0}, std::size_t{1}, std::size_t{4096}, 130 * KiB + 1}) {
      SCOPED_TRACE(size);
      const Move move = prepare(verb, pairing, {{5, 67, size}});
      const std::span<std::byte> local = (*here)[move.local].span().subspan(5, size);
      const RemoteSlice remote = move.key.slice(67, size);
      expect_arrival(move, [&] {
        return verb == Verb::put ? here->peer.put(local, remote, {}, Completion::visible_at_target)
                                 : here->peer.read(local, remote);
      });
    }
  });
  EXPECT_THAT(here->peer.explain(), HasSubstr(route_for(gpu_to_gpu)));
  EXPECT_EQ(here->peer.metrics().fallbacks, 0U) << report();
}

TEST_P(GpuTransferRoutes, AListOfManyLengthsMovesInEveryPairing) {
  const Layout layout = scattered(36, {0, 1, 3, 15, 16, 33, 576, 4096, 32 * KiB - 1, 32 * KiB, 32 * KiB + 1, 70'001});
  for_each_way(all_pairings, [&](Verb verb, Pairing pairing) { expect_arrival(prepare(verb, pairing, layout)); });
}

TEST_P(GpuTransferRoutes, TheFarEndReachesTheNearEndsGpuMemory) {
  constexpr std::size_t size = 100'001;
  const Block target = near->make(Kind::gpu, size);
  const Key key = near->key(target);
  catch_up(here->worker);
  const Block source = far->make(Kind::gpu, size, 1), echo = far->make(Kind::gpu, size);
  ASSERT_TRUE(succeeds(outcome(far->start([=](Party& party) {
    return party.peer.put(party[source].span(), party.context.import_key(key), {}, Completion::visible_at_target);
  }))));
  EXPECT_TRUE(holds(near->contents(target), 1));
  ASSERT_TRUE(succeeds(outcome(
      far->start([=](Party& party) { return party.peer.read(party[echo].span(), party.context.import_key(key)); }))));
  EXPECT_TRUE(holds(far->contents(echo), 1));
}

WEFT_ON_ROUTES(GpuTransferRoutes, all_routes());

using GpuLists = GpuPair;

TEST_P(GpuLists, EveryAlignmentMeetsEveryOther) {
  constexpr std::size_t slot = 1024;
  Layout layout;
  for (const std::size_t size : {7, 16, 47, 577}) {
    for (std::size_t pair = 0; pair < 256; ++pair) {
      layout.push_back({layout.size() * slot + pair / 16, layout.size() * slot + pair % 16, size});
    }
  }
  for_each_way(main_pairings, [&](Verb verb, Pairing pairing) { expect_arrival(prepare(verb, pairing, layout)); });
}

TEST_P(GpuLists, ThousandsOfElementsMove) {
  for (const std::size_t count : {4096, 4097, 9001}) {
    SCOPED_TRACE(count);
    const Layout layout = scattered(count, {1, 24, 61});
    const std::span pairings = std::span{main_pairings}.first(count > 5000 ? 3 : 1);
    for_each_way(pairings, [&](Verb verb, Pairing pairing) { expect_arrival(prepare(verb, pairing, layout)); });
  }
}

TEST_P(GpuLists, MegabytesMoveAloneAndAmongSmallElements) {
  for_each_way(std::array{gpu_to_gpu}, [&](Verb verb, Pairing pairing) {
    expect_arrival(prepare(verb, pairing, {{1, 2, 5 * MiB + 3}}));
    expect_arrival(prepare(verb, pairing, scattered(5, {9, 2 * MiB + 1})));
  });
}

TEST_P(GpuLists, OneListSpansManyRegionsOnEachSide) {
  for_each_way(main_pairings, [&](Verb verb, Pairing pairing) {
    std::vector<Move> moves(12);
    for (std::size_t i = 0; i < moves.size(); ++i) moves[i] = prepare(verb, pairing, scattered(3, {100 + 500 * i, 7}));
    std::vector<Element> list;
    for (std::size_t turn = 0; turn < 3; ++turn) {
      for (const Move& move : moves) {
        const Piece& piece = move.layout[turn];
        list.emplace_back((*here)[move.local].region().slice(piece.local, piece.size),
                          move.key.slice(piece.remote, piece.size));
      }
    }
    ASSERT_TRUE(succeeds(post(here->peer, verb, list)));
    for (const Move& move : moves) EXPECT_TRUE(arrived(move));
  });
}

// The driver lays such allocations side by side, and refuses a copy of its own that runs from one into the next.
TEST_P(GpuLists, NeighbouringAllocationsMoveToAndFromOneRemoteRange) {
  for_each_way(std::span{main_pairings}.first(2), [&](Verb verb, Pairing pairing) {
    for (const auto& [count, size] : {std::pair<std::size_t, std::size_t>{2, 4 * KiB}, {2, MiB}, {3, MiB}, {6, 256}}) {
      SCOPED_TRACE(::testing::Message{} << count << " allocations of " << size << " bytes");
      const Block remote = far->make(pairing.second, count * size, verb == Verb::put ? 0 : 1);
      const RemoteRegion key = import(remote);
      std::vector<Block> blocks(count);
      for (Block& block : blocks) block = near->make(Kind::gpu, size);
      const Bytes whole = pattern(count * size, 1);
      std::vector<Element> list;
      for (std::size_t i = 0; i < count; ++i) {
        if (verb == Verb::put) (*here)[blocks[i]].assign(std::span{whole}.subspan(i * size, size));
        list.emplace_back((*here)[blocks[i]].region(), key.slice(i * size, size));
      }
      ASSERT_TRUE(succeeds(post(here->peer, verb, list))) << report();
      EXPECT_TRUE(equal(far->contents(remote), whole));
      for (std::size_t i = 0; i < count; ++i) EXPECT_TRUE(holds(near->contents(blocks[i]), 1, i * size)) << i;
    }
  });
}

TEST_P(GpuLists, AFlushCoversManyTransfersWhoseFuturesWereDropped) {
  for_each_way(main_pairings, [&](Verb verb, Pairing pairing) {
    const Move move = prepare(verb, pairing, scattered(200, {8, 700, 9000}));
    for (const Piece& piece : move.layout) {
      const Slice local = (*here)[move.local].region().slice(piece.local, piece.size);
      const RemoteSlice remote = move.key.slice(piece.remote, piece.size);
      verb == Verb::put ? here->peer.put(local, remote) : here->peer.read(local, remote);
    }
    ASSERT_TRUE(succeeds(here->peer.flush()));
    EXPECT_TRUE(arrived(move));
  });
}

TEST_P(GpuLists, ASourceMayChangeOnceItsPutHasCompleted) {
  const Move move = prepare(Verb::put, gpu_to_gpu, one_block(large_size));
  must(here->peer.put((*here)[move.local].span().first(large_size), move.key.slice(0, large_size)));
  near->refill(move.local, 1);
  must(here->peer.flush());
  EXPECT_TRUE(arrived(move));
}

TEST_P(GpuLists, PackingForcesStaging) {
  connect({{"packing", "always"}});
  for_each_way(main_pairings, [&](Verb verb, Pairing pairing) {
    expect_arrival(prepare(verb, pairing, scattered(10, {5, 40'000})), {}, "staged");
  });
}

TEST_P(GpuLists, OneBlockOfTheCopyKernelIsEnough) {
  connect({{"copy_blocks", "1"}});
  if (is_simulated()) take_widest_copy_grid();
  for_each_way(std::array{gpu_to_gpu}, [&](Verb verb, Pairing pairing) {
    expect_arrival(prepare(verb, pairing, scattered(600, {3, 576, 4100})));
    expect_arrival(prepare(verb, pairing, scattered(4, {100'001})));
  });
  if (is_simulated()) {
    EXPECT_EQ(take_widest_copy_grid(), has_gpu_direct() ? 0U : 1U);
  }
}

WEFT_ON_ROUTES(GpuLists, main_routes());

}  // namespace
}  // namespace weft::test
