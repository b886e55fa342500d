// Page tables over GPU memory.
#include "gpu/support/gpu_pair.hpp"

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

WEFT_ON_ROUTES(GpuPages, main_routes());

}  // namespace
}  // namespace weft::test
