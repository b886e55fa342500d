// Memory that one side's GPU cannot map, and host memory that a GPU can reach, move without being staged.
#include "gpu/support/gpu_pair.hpp"

#include <numeric>

namespace weft::test {
namespace {

constexpr std::array direct_kinds{Kind::allocated, Kind::pinned, Kind::gpu, Kind::virtual_private, Kind::pool_private};

class GpuDirectRoutes : public GpuPair {
 protected:
  static std::vector<Pairing> direct_pairings() {
    std::vector<Pairing> pairings;
    for (const Kind here : direct_kinds) {
      for (const Kind there : direct_kinds) {
        if (is_on_gpu(here) || is_on_gpu(there)) pairings.push_back({here, there});
      }
    }
    return pairings;
  }

  /// One for each way in which the peer copies: from a window, from allocated memory, and through the bounce buffer.
  static constexpr std::array delegated{Pairing{Kind::gpu, Kind::pinned}, Pairing{Kind::allocated, Kind::gpu},
                                        Pairing{Kind::virtual_private, Kind::virtual_private}};
};

TEST_P(GpuDirectRoutes, ListsAreNotStaged) {
  connect({{"fallback", "error"}});
  for_each_way(direct_pairings(), [&](Verb verb, Pairing pairing) {
    expect_arrival(prepare(verb, pairing, scattered(12, {3, 32 * KiB, 5001})));
  });
  EXPECT_EQ(bytes_by("", "staged"), 0U) << report();
}

TEST_P(GpuDirectRoutes, PagesOfManyTensorsAreNotStaged) {
  constexpr std::size_t page_size = 1024, tensors = 3, per_tensor = 900, tensor_size = per_tensor * page_size;
  std::vector<std::size_t> mine_chosen(tensors * per_tensor), theirs_chosen(mine_chosen.size());
  std::iota(theirs_chosen.begin(), theirs_chosen.end(), 0);
  for (std::size_t page = 0; page < mine_chosen.size(); ++page) mine_chosen[page] = page * 7 % mine_chosen.size();
  for_each_way(direct_pairings(), [&](Verb verb, Pairing pairing) {
    const bool is_put = verb == Verb::put;
    PageTable mine;
    std::vector<Block> blocks;
    for (std::uint64_t seed = 1; seed <= tensors; ++seed)
      mine.add((*here)[blocks.emplace_back(near->make(pairing.first, tensor_size, is_put ? seed : 0))].region(),
               page_size, page_size, per_tensor);
    const Block pool = far->make(pairing.second, tensors * tensor_size, is_put ? 0 : 9);
    const RemotePageTable theirs{import(pool), page_size};
    ASSERT_TRUE(succeeds(post(here->peer, verb, mine[mine_chosen], theirs[theirs_chosen]))) << report();

    Bytes local;
    for (const Block block : blocks) std::ranges::copy(near->contents(block), std::back_inserter(local));
    const Bytes remote = far->contents(pool);
    ASSERT_FALSE(untouched(is_put ? local : remote));
    for (std::size_t page = 0; page < mine_chosen.size(); ++page)
      ASSERT_EQ(std::memcmp(&local[mine_chosen[page] * page_size], &remote[page * page_size], page_size), 0) << page;
  });
  EXPECT_EQ(bytes_by("", "staged"), 0U) << report();
}

TEST_P(GpuDirectRoutes, MessagesBetweenPrivateMemoryAreNotStaged) {
  expect_message(*near, *far, {Kind::virtual_private, Kind::virtual_private}, MiB + 5);
  expect_message(*near, *far, {Kind::pool_private, Kind::gpu}, MiB + 5);
  EXPECT_EQ(bytes_by("", "staged"), 0U) << report();
}

TEST_P(GpuDirectRoutes, FabricHandlesAreMapped) {
  const Result<Move> move =
      attempt([&] { return prepare(Verb::put, {Kind::gpu, Kind::virtual_fabric}, one_block(3 * MiB)); });
  if (!move && !is_simulated()) GTEST_SKIP() << "this machine has no fabric handles: " << move.message();
  expect_arrival(move.value(), {}, "cuda_ipc");
}

TEST_P(GpuDirectRoutes, ThePeerCopiesOnlyThroughALiveKey) {
  for_each_way(delegated, [&](Verb verb, Pairing pairing) {
    const Move move = prepare(verb, pairing, scattered(4, {50'000}));
    far->run([block = move.remote](Party& party) { party[block].region() = {}; });
    EXPECT_TRUE(fails(start(move), Errc::stale_key));
    EXPECT_TRUE(untouched(destination(move)));
  });
  const Move move = prepare(Verb::put, {Kind::gpu, Kind::virtual_private}, scattered(4, {50'000}));
  must(start(move));
  far->run([block = move.remote](Party& party) { party[block].free(); });
  EXPECT_TRUE(fails(start(move), Errc::stale_key, "freed"));
}

TEST_P(GpuDirectRoutes, NothingLandsOnceATransferThatThePeerCopiesIsCancelled) {
  for_each_way(delegated, [&](Verb verb, Pairing pairing) {
    if (route_for(pairing, MiB) == "cuda_ipc") return;  // Within one process, private memory is reached directly.
    const Move move = prepare(verb, pairing, scattered(4, {50'000}));
    must(start(move));
    (verb == Verb::put ? far : near)->refill(verb == Verb::put ? move.remote : move.local, 0);
    far->pause();
    EXPECT_TRUE(fails(start(move).timeout(20ms), Errc::timed_out));
    far->resume();
    static_cast<void>(wait(here->peer.flush()));
    settle();
    EXPECT_TRUE(untouched(destination(move)));
  });
}

TEST_P(GpuDirectRoutes, CopyKernelsHaveTheDefaultPriorityAndABoundedGrid) {
  if (!is_simulated()) GTEST_SKIP() << "only the simulated driver tells of launches";
  for (const auto& [kind, most_blocks] :
       {std::pair{Kind::gpu, 4 * simulated_sms}, {Kind::allocated, simulated_sms / 4}}) {
    const Move move = prepare(Verb::put, {Kind::gpu, kind}, scattered(60, {32 * KiB}));
    take_widest_copy_grid();
    expect_arrival(move);
    EXPECT_EQ(take_widest_copy_grid(), most_blocks);
  }
  EXPECT_EQ(highest_stream_priority(), 0);
}

WEFT_ON_ROUTES(GpuDirectRoutes, (std::vector<Route>{{"shm,cuda_ipc", Mode::inline_progress, Place::same_process},
                                                    {"tcp,cuda_ipc", Mode::threaded, Place::other_process}}));

}  // namespace
}  // namespace weft::test
