// An owner frees memory that a peer has mapped. The peer's copies fail, and the GPU gets the memory back.
#include "gpu/support/gpu_pair.hpp"

#include <numeric>

namespace weft::test {
namespace {

class GpuFreedMemory : public GpuPair {
 protected:
  /// Three physical allocations, if it is virtual memory.
  const Layout large{{0, 0, 1000}, {1000, 2 * MiB + 5, 1000}, {2000, 6 * MiB - 1064, 1000}};

  void expect_failure_without_note(const Move& move) {
    EXPECT_TRUE(fails(start(move, Signal::note(1)), Errc::stale_key, "freed"));
    const Started note = far->start([](Party& party) { return party.worker.next_note(); });
    must(post(here->peer, Verb::put, {}, Signal::note(2)));
    EXPECT_EQ(outcome(note).value(), 2U);
  }
};

TEST_P(GpuFreedMemory, ACopyThroughItsOldMappingFailsAtOnce) {
  const std::array pairings{gpu_to_gpu, Pairing{Kind::gpu, Kind::virtual_shared},
                            Pairing{Kind::gpu, Kind::pool_shared}};
  for (const Layout& layout : {scattered(3, {1000}), large}) {
    for_each_way(pairings, [&](Verb verb, Pairing pairing) {
      const Move move = prepare(verb, pairing, layout);
      must(start(move));
      far->run([block = move.remote](Party& party) { party[block].free(); });
      const Block successor = far->make(pairing.second, move.remote.size);
      expect_failure_without_note(move);
      EXPECT_TRUE(untouched(far->contents(successor)));
    });
  }
}

TEST_P(GpuFreedMemory, ACopyToAPieceThatWasUnmappedAndMappedAgainFails) {
  for (const std::size_t piece : {0, 1, 2}) {
    for_each_way(std::array{Pairing{Kind::gpu, Kind::virtual_shared}}, [&](Verb verb, Pairing pairing) {
      const Move move = prepare(verb, pairing, large);
      must(start(move));
      far->run([block = move.remote, piece](Party& party) { party[block].replace_granule(piece); });
      expect_failure_without_note(move);
    });
  }
}

TEST_P(GpuFreedMemory, OneFreedTensorFailsATransferOfPagesFromAll) {
  constexpr std::size_t page_size = 128 * KiB, tensor_size = 2 * MiB, tensors = 4;
  const PageTable mine{(*here)[near->make(Kind::gpu, tensors * tensor_size, 1)].region(), page_size};
  RemotePageTable theirs;
  std::vector<Block> blocks;
  for (std::size_t index = 0; index < tensors; ++index)
    theirs.add(import(blocks.emplace_back(far->make(Kind::gpu, tensor_size))), page_size, page_size,
               tensor_size / page_size);
  std::vector<int> pages(mine.size());
  std::iota(pages.begin(), pages.end(), 0);
  must(here->peer.put(mine[pages], theirs[pages]));
  far->run([block = blocks[2]](Party& party) { party[block].free(); });
  EXPECT_TRUE(fails(here->peer.put(mine[pages], theirs[pages]), Errc::stale_key, "freed"));
}

TEST_P(GpuFreedMemory, TheCheckNeedsNoWorkerOfTheOwners) {
  const Block local = far->make(Kind::gpu, 2 * MiB, 1), target = near->make(Kind::gpu, 2 * MiB);
  const Key key = near->key(target);
  const auto put = [&] {
    return far->start([=](Party& party) { return party.peer.put(party[local].span(), party.context.import_key(key)); });
  };
  outcome(put()).value();

  // Nothing drives this side's worker from here on, and one with a thread is frozen.
  const auto outcome_alone = [&](Started started) {
    return far->run([index = started.index](Party& party) {
      return party.started[index].wait_for(patience) ? party.started[index].result().error().value() : -1;
    });
  };
  near->pause();
  EXPECT_EQ(outcome_alone(put()), 0);
  (*here)[target].free();
  for (int round = 0; round < 2; ++round) EXPECT_EQ(outcome_alone(put()), static_cast<int>(Errc::stale_key));
}

TEST_P(GpuFreedMemory, APutToAStoppedOwnerCanBeGivenUp) {
  const Move move = prepare(Verb::put, gpu_to_gpu, large);
  must(start(move));
  far->pause();
  EXPECT_TRUE(fails(start(move).timeout(50ms), Errc::timed_out));
  far->resume();
  expect_arrival(move);
}

TEST_P(GpuFreedMemory, IsBackWhenTheLastReleaseEnds) {
  constexpr std::size_t size = 16 * MiB;
  const std::span<std::byte> bytes = (*here)[near->make(Kind::gpu, 64)].span();
  for (const Kind kind : {Kind::gpu, Kind::virtual_shared}) {
    const Block block = far->make(kind, size);
    must(here->peer.read(bytes, import(block).slice(0, 64)));
    const std::size_t before = free_gpu_memory();
    near->pause();
    far->discard(block);
    EXPECT_GE(free_gpu_memory(), before + size) << kind;
    near->resume();
  }
}

TEST_P(GpuFreedMemory, MemoryThatWasOnlyReleasedIsMappedAgain) {
  Move move = prepare(Verb::put, gpu_to_gpu, large);
  for (int round = 0; round < 3; ++round) {
    expect_arrival(move);
    far->run([block = move.remote](Party& party) { party[block].region() = {}; });
    far->refill(move.remote, 0);
    move.key = import(move.remote);
  }
}

WEFT_ON_ROUTES(GpuFreedMemory, (std::vector<Route>{{"shm,cuda_ipc", Mode::threaded, Place::other_process},
                                                   {"tcp,cuda_ipc", Mode::inline_progress, Place::other_process}}));

}  // namespace
}  // namespace weft::test
