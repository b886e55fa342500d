// Page tables over GPU memory.
#include "gpu/support/gpu_pair.hpp"
#include "support/cache_shapes.hpp"

#include <algorithm>
#include <numeric>
#include <random>

namespace weft::test {
namespace {

/// The table of one side: equal runs, one behind the other, the last one first.
struct Shape {
  std::size_t page_size;
  std::size_t stride;
  std::size_t runs;
  std::size_t pages_in_run;
  std::size_t margin = 0;

  [[nodiscard]] std::size_t run_offset(std::size_t run) const {
    return margin + (runs - 1 - run) * pages_in_run * stride;
  }
  [[nodiscard]] std::size_t offset(std::size_t page) const {
    return run_offset(page / pages_in_run) + page % pages_in_run * stride;
  }

  template <class Table, class Memory>
  [[nodiscard]] Table table(const Memory& memory) const {
    Table made;
    for (std::size_t run = 0; run < runs; ++run) {
      made.add(memory.slice(run_offset(run), pages_in_run * stride), page_size, stride, pages_in_run);
    }
    return made;
  }
};

template <class Index>
std::vector<Index> shuffled(std::size_t first, std::size_t among, std::size_t count, unsigned seed) {
  std::vector<Index> pages(among);
  std::iota(pages.begin(), pages.end(), static_cast<Index>(first));
  std::ranges::shuffle(pages, std::mt19937{seed});
  pages.resize(count);
  return pages;
}

class GpuPages : public GpuPair {
 protected:
  /// The memory holds both tables whole.
  Move prepare_tables(Verb verb, Pairing pairing, const Shape& local, const Shape& remote) {
    const auto end = [](const Shape& shape) { return shape.margin + shape.runs * shape.pages_in_run * shape.stride; };
    Move move = prepare(verb, pairing, {{end(local), end(remote), 0}});
    mine = local.table<PageTable>((*here)[move.local].region());
    theirs = remote.table<RemotePageTable>(move.key);
    return move;
  }

  template <class Local, class Remote>
  void expect_pages(std::span<const Pairing> pairings, const Shape& local, const std::vector<Local>& local_pages,
                    const Shape& remote, const std::vector<Remote>& remote_pages) {
    for_each_way(pairings, [&](Verb verb, Pairing pairing) {
      Move move = prepare_tables(verb, pairing, local, remote);
      for (std::size_t i = 0; i < local_pages.size(); ++i) {
        move.layout.push_back({local.offset(static_cast<std::size_t>(local_pages[i])),
                               remote.offset(static_cast<std::size_t>(remote_pages[i])), local.page_size});
      }
      expect_arrival(move, [&] {
        // The indices are gone when the call returns.
        std::vector<Local> from = local_pages;
        std::vector<Remote> to = remote_pages;
        Future<void> moved = post(here->peer, verb, mine[from], theirs[to]);
        std::ranges::fill(from, 0);
        std::ranges::fill(to, 0);
        return moved;
      });
    });
  }

  struct Caches {
    std::vector<Block> near_tensors;
    std::vector<Block> far_tensors;
  };
  /// Makes both caches and their tables. The last of the far tensors is of `last_kind`.
  Caches prepare_caches(const Handover& handover, Verb verb, Pairing pairing, Kind last_kind) {
    Caches caches;
    std::vector<Slice> local;
    std::vector<RemoteSlice> remote;
    for (std::size_t n = 0; n < handover.tensor_count(handover.local); ++n) {
      caches.near_tensors.push_back(
          near->make(pairing.first, handover.tensor_size(handover.local), verb == Verb::put ? n + 1 : 0));
      local.push_back((*here)[caches.near_tensors.back()].region());
    }
    for (std::size_t n = 0, count = handover.tensor_count(handover.remote); n < count; ++n) {
      caches.far_tensors.push_back(far->make(n + 1 == count ? last_kind : pairing.second,
                                             handover.tensor_size(handover.remote), verb == Verb::read ? n + 1 : 0));
      remote.push_back(import(caches.far_tensors.back()));
    }
    mine = PageTable{local, handover.dimensions(handover.local), handover.head_size};
    theirs = RemotePageTable{remote, handover.dimensions(handover.remote), handover.head_size};
    return caches;
  }

  void expect_caches(const Handover& handover, Verb verb, const Caches& caches) {
    const bool is_put = verb == Verb::put;
    const std::vector<Bytes> images = is_put ? handover.expected(handover.local, handover.remote)
                                             : handover.expected(handover.remote, handover.local);
    for (std::size_t n = 0; n < images.size(); ++n)
      EXPECT_TRUE(
          equal(is_put ? far->contents(caches.far_tensors[n]) : near->contents(caches.near_tensors[n]), images[n]))
          << n;
  }

  void expect_handover(const Handover& handover, Verb verb, Pairing pairing, Kind last_kind) {
    SCOPED_TRACE(handover);
    const Caches caches = prepare_caches(handover, verb, pairing, last_kind);
    ASSERT_TRUE(succeeds(post(here->peer, verb, chosen_in(mine, handover.local), chosen_in(theirs, handover.remote))));
    expect_caches(handover, verb, caches);
  }

  static constexpr std::array only_gpus{gpu_to_gpu};
  PageTable mine;
  RemotePageTable theirs;
};

TEST_P(GpuPages, ShuffledPagesOfOneRunMoveInEveryPairing) {
  const Shape shape{4096, 4096, 1, 100};
  expect_pages(all_pairings, shape, shuffled<std::int32_t>(0, 100, 70, 1), shape,
               shuffled<std::uint64_t>(0, 100, 70, 2));
}

TEST_P(GpuPages, OddPagesWithUnequalStridesKeepTheGapsBetweenThem) {
  expect_pages(main_pairings, {577, 601, 1, 300, 3}, shuffled<std::int32_t>(0, 300, 257, 1), {577, 640, 1, 280, 8},
               shuffled<std::uint64_t>(0, 280, 257, 2));
}

TEST_P(GpuPages, PagesMoveAcrossRunsAndWithinALaterOne) {
  const Shape local{1000, 1024, 3, 40}, remote{1000, 1008, 4, 30, 16};
  expect_pages(main_pairings, local, shuffled<std::int64_t>(0, 120, 100, 1), remote,
               shuffled<std::uint32_t>(0, 120, 100, 2));
  expect_pages(only_gpus, local, shuffled<std::int64_t>(40, 40, 25, 1), remote, shuffled<std::uint32_t>(90, 30, 25, 2));
}

TEST_P(GpuPages, PagesLargerThanAKernelsTileMove) {
  for (const std::size_t size : {32 * KiB, 32 * KiB + 1, 100'003UL}) {
    SCOPED_TRACE(size);
    expect_pages(only_gpus, {size, size + 5, 1, 7}, shuffled<std::int64_t>(0, 7, 5, 1), {size, size, 1, 6},
                 shuffled<std::uint32_t>(0, 6, 5, 2));
  }
}

TEST_P(GpuPages, NoPageOnePageAndTensOfThousandsMove) {
  for (const std::size_t count : {0, 1, 20'000}) {
    SCOPED_TRACE(count);
    const Shape shape{16, 16, 1, count + 2};
    expect_pages(only_gpus, shape, shuffled<std::int32_t>(0, count + 2, count, 1), shape,
                 shuffled<std::uint64_t>(0, count + 2, count, 2));
  }
}

TEST_P(GpuPages, OneBadIndexRejectsThemAll) {
  const Shape shape{256, 256, 1, 8};
  for_each_way(main_pairings, [&](Verb verb, Pairing pairing) {
    const Move move = prepare_tables(verb, pairing, shape, shape);
    const std::vector<std::int64_t> good{0, 1, 2};
    // The last would be a good index if it were cut to 32 bits.
    for (const std::int64_t index : {8L, -1L, (1L << 32) + 2}) {
      const std::vector<std::int64_t> bad{0, 1, index};
      EXPECT_TRUE(fails(post(here->peer, verb, mine[bad], theirs[good]), Errc::out_of_bounds)) << index;
      EXPECT_TRUE(fails(post(here->peer, verb, mine[good], theirs[bad]), Errc::out_of_bounds)) << index;
    }
    settle();
    EXPECT_TRUE(untouched(destination(move)));
  });
  expect_still_working();
}

TEST_P(GpuPages, CachesOfAnyLayoutBlockSizeAndWidthHandOver) {
  const std::vector<Handover> handovers = all_handovers();
  for_each_way(only_gpus, [&](Verb verb, Pairing pairing) {
    for (const Handover& handover : handovers) expect_handover(handover, verb, pairing, pairing.second);
  });
  for_each_way(all_pairings,
               [&](Verb verb, Pairing pairing) { expect_handover(handovers[7], verb, pairing, pairing.second); });
}

TEST_P(GpuPages, ACacheMovesWholeThoughOneOfItsTensorsCannotBeMapped) {
  for (const Verb verb : all_verbs) expect_handover(all_handovers()[1], verb, gpu_to_gpu, Kind::pool_private);
}

TEST_P(GpuPages, SeveralPairsMoveAsOneOperation) {
  const Handover handover = all_handovers()[9];
  const Caches caches = prepare_caches(handover, Verb::put, gpu_to_gpu, Kind::gpu);
  const auto pair_for = [&](int kv) {
    return PagePair{mine.select({{"kv", kv}, {"block", handover.local.chosen_blocks}}),
                    theirs.select({{"kv", kv}, {"block", handover.remote.chosen_blocks}})};
  };
  ASSERT_TRUE(succeeds(here->peer.put(std::array{pair_for(1), pair_for(0)}, {}, Completion::visible_at_target)));
  expect_caches(handover, Verb::put, caches);
}

WEFT_ON_ROUTES(GpuPages, main_routes());

}  // namespace
}  // namespace weft::test
