// Puts and reads that name two page tables and two index arrays.
#include "support/transfer.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <limits>
#include <numeric>

namespace weft::test {
namespace {

constexpr std::size_t page = 256;

/// Eight pages back to back on each side, of which a test moves those that `layout` names.
struct EightPages : Transfer {
  EightPages(Side& initiator, Side& target, const Way& way, const Layout& layout)
      : Transfer(initiator, target, way, padded(layout)), here(local, page), there(key, page) {}

  static Layout padded(Layout layout) {
    layout.push_back({8 * page, 8 * page, 0});
    return layout;
  }

  PageTable here;
  RemotePageTable there;
};

std::size_t resident_bytes() {
  std::size_t pages = 0;
  std::ifstream{"/proc/self/statm"} >> pages >> pages;
  return pages * static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
}

class PagedTransfer : public ListPair {
 protected:
  template <class LocalIndex, class RemoteIndex>
  void expect_moved(Verb verb) {
    const EightPages pages{*a, *b, {verb}, {{7 * page, 0, page}, {0, 5 * page, page}, {3 * page, 7 * page, page}}};
    const std::array<LocalIndex, 3> local{7, 0, 3};
    const std::vector<RemoteIndex> remote{0, 5, 7};
    ASSERT_TRUE(succeeds(post(a->peer, verb, pages.here[local], pages.there[remote])));
    EXPECT_TRUE(pages.arrived());
  }

  /// `bad` comes last of 38 indices, on one side and then on the other.
  template <class Index>
  void expect_rejected(Index bad) {
    SCOPED_TRACE(bad);
    const std::vector<Index> good(38, 1);
    std::vector<Index> spoiled = good;
    spoiled.back() = bad;
    for (const Verb verb : all_verbs) {
      const EightPages pages{*a, *b, {verb}, {}};
      for (const auto& result : {wait(post(a->peer, verb, pages.here[spoiled], pages.there[good])),
                                 wait(post(a->peer, verb, pages.here[good], pages.there[spoiled]))}) {
        for (const std::string& words : {std::string{"page"}, std::string{"37"}, std::to_string(bad)}) {
          EXPECT_TRUE(fails(result, Errc::out_of_bounds, words));
        }
      }
      settle();
      EXPECT_TRUE(untouched(pages.destination()));
    }
  }
};

TEST_P(PagedTransfer, PagesAreNumberedThroughRunsOfDifferentStrides) {
  // Here 700 pages 300 bytes apart and then 800 back to back; there, three runs of 500 that lie in reverse order.
  constexpr std::size_t count = 1500;
  constexpr std::size_t second_run = 700 * 300 + 5;
  constexpr std::size_t stride = 2 * page;
  constexpr std::size_t run_size = 500 * stride;
  std::vector<std::uint32_t> local;
  std::vector<std::uint32_t> remote;
  Layout layout{{second_run + 800 * page, 3 * run_size, 0}};
  for (std::size_t i = 0; i < count - 100; ++i) {
    const std::size_t mine = local.emplace_back(i * 7 % count);
    const std::size_t theirs = remote.emplace_back(i * 11 % count);
    layout.push_back({mine < 700 ? mine * 300 : second_run + (mine - 700) * page,
                      (2 - theirs / 500) * run_size + theirs % 500 * stride, page});
  }

  for_each_setting_and_way([&](const Way& way) {
    const Transfer transfer{*a, *b, way, layout};
    PageTable here;
    here.add(transfer.local, page, 300, 700).add(transfer.local.slice(second_run, 800 * page), page, page, 800);
    RemotePageTable there;
    for (const std::size_t run : {2, 1, 0}) there.add(transfer.key.slice(run * run_size, run_size), page, stride, 500);
    EXPECT_EQ(here.size(), count);
    EXPECT_EQ(there.size(), count);
    ASSERT_TRUE(succeeds(post(a->peer, way.verb, here[local], there[remote])));
    EXPECT_TRUE(transfer.arrived());
  });
}

TEST_P(PagedTransfer, RunsMayLieInDifferentRegionsAndHavePagesOfDifferentSizes) {
  for (const Verb verb : all_verbs) {
    const Transfer keys{*a, *b, {verb, Memory::allocated, Memory::heap}, {{100, 0, 100}, {0, 100, 100}}};
    const Transfer values{*a, *b, {verb, Memory::heap, Memory::allocated}, {{0, 9000, 9000}, {9000, 0, 9000}}};
    PageTable here{keys.local, 100};
    RemotePageTable there{keys.key, 100};
    here.add(values.local, 9000, 9000, 2);
    there.add(values.key, 9000, 9000, 2);
    ASSERT_TRUE(succeeds(post(a->peer, verb, here[std::array{2, 1, 3, 0}], there[std::array{3, 0, 2, 1}])));
    EXPECT_TRUE(keys.arrived());
    EXPECT_TRUE(values.arrived());
  }
}

TEST_P(PagedTransfer, IndicesMayBeSignedOrUnsignedOfEitherWidth) {
  for (const Verb verb : all_verbs) {
    expect_moved<std::int32_t, std::uint64_t>(verb);
    expect_moved<std::uint32_t, std::int64_t>(verb);
    expect_moved<std::int64_t, std::int32_t>(verb);
    expect_moved<std::uint64_t, std::uint32_t>(verb);
  }
}

TEST_P(PagedTransfer, ANegativeIndexRejectsTheTransfer) {
  expect_rejected<std::int32_t>(-1);
  expect_rejected<std::int64_t>(-1);
  expect_rejected(std::numeric_limits<std::int32_t>::min());
  expect_rejected(std::numeric_limits<std::int64_t>::min());
}

TEST_P(PagedTransfer, AnIndexPastTheTableRejectsTheTransfer) {
  expect_rejected<std::int32_t>(8);
  expect_rejected(std::numeric_limits<std::uint32_t>::max());
  expect_rejected(std::numeric_limits<std::uint64_t>::max());
  // Each is page 1 again if it is cut to 32 bits, or if its offset wraps.
  expect_rejected((std::int64_t{1} << 32) + 1);
  expect_rejected((std::uint64_t{1} << 56) + 1);
}

TEST_P(PagedTransfer, SidesThatDifferInPageCountOrSizeAreRejected) {
  for (const Verb verb : all_verbs) {
    const EightPages pages{*a, *b, {verb}, {}};
    const RemotePageTable halves{pages.key, page / 2};
    const std::array two{0, 1};
    const std::array three{0, 1, 2};
    EXPECT_TRUE(fails(post(a->peer, verb, pages.here[two], pages.there[three]),
                      {Errc::length_mismatch, Errc::invalid_argument}));
    EXPECT_TRUE(fails(post(a->peer, verb, pages.here[two], halves[two]), Errc::length_mismatch, "page"));
    settle();
    EXPECT_TRUE(untouched(pages.destination()));
  }
}

TEST_P(PagedTransfer, ARemoteTableIsHeldToItsKeysRightsAndOwner) {
  const Region local = a->filled(Memory::heap, page, 1);
  const Region read_only = b->memory(Memory::allocated, page, Access::read);
  const PageTable here{local, page};
  const std::array first{0};
  EXPECT_TRUE(fails(a->peer.put(here[first], RemotePageTable{a->import(read_only), page}[first]), Errc::access_denied));
  EXPECT_TRUE(fails(a->peer.put(here[first], RemotePageTable{a->import(local), page}[first]), Errc::wrong_peer));
  settle();
  EXPECT_TRUE(untouched(read_only.bytes()));
}

TEST_P(PagedTransfer, ARunIsCheckedWhenItIsAdded) {
  const Region memory = a->memory(Memory::heap, 1000);
  PageTable table;
  const auto add = [&](const Slice& slice, std::size_t page_size, std::size_t stride, std::size_t count) {
    return attempt([&] { table.add(slice, page_size, stride, count); });
  };
  EXPECT_TRUE(fails(add(memory, 101, 300, 4), Errc::out_of_bounds));
  EXPECT_TRUE(fails(add(memory.slice(901, 100), 100, 100, 1), Errc::out_of_bounds));
  EXPECT_TRUE(fails(add(memory, 100, std::size_t{1} << 63, 3), Errc::out_of_bounds));
  EXPECT_TRUE(fails(add(memory, 100, 99, 2), Errc::invalid_argument));
  EXPECT_EQ(table.size(), 0U);
  // The last page needs no whole stride behind it.
  EXPECT_TRUE(succeeds(add(memory, 100, 300, 4)));
  EXPECT_EQ(table.size(), 4U);
}

TEST_P(PagedTransfer, ConsecutivePagesMergeUnlessTheyAreSpacedOut) {
  for (const Verb verb : all_verbs) {
    const EightPages pages{*a, *b, {verb}, {{page, 4 * page, 3 * page}, {6 * page, 0, page}}};
    const std::uint64_t before = a->peer.metrics().list_segments;
    ASSERT_TRUE(succeeds(post(a->peer, verb, pages.here[std::array{1, 2, 3, 6}], pages.there[std::array{4, 5, 6, 0}])));
    EXPECT_TRUE(pages.arrived());
    EXPECT_EQ(a->peer.metrics().list_segments - before, 2U);

    RemotePageTable spaced;
    spaced.add(pages.key, page, page + 1, 3);
    const std::array all{0, 1, 2};
    ASSERT_TRUE(succeeds(post(a->peer, verb, pages.here[all], spaced[all])));
    EXPECT_EQ(a->peer.metrics().list_segments - before, 2U + 3U);
  }
}

TEST_P(PagedTransfer, ATableTakesNoMemoryPerPage) {
  // Registering the region with a card would fault all of it in.
  if (lane() == "verbs") connect({{"packing", "always"}});
  // Address space that is never touched, but for its last byte.
  constexpr std::size_t size = sanitized ? 256 * MiB : 4 * GiB + 1;
  void* space = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (space == MAP_FAILED) GTEST_SKIP() << "this system does not hand out " << size << " bytes of address space";
  const std::shared_ptr<void> unmap{space, [](void* start) { ::munmap(start, size); }};
  const Region local = a->context.register_memory({space, size});
  const Region remote = b->filled(Memory::heap, 1, 1);

  const std::size_t before = resident_bytes();
  const PageTable here{local, 1};
  EXPECT_EQ(here.size(), size);
  ASSERT_TRUE(succeeds(a->peer.read(here[std::array{size - 1}], RemotePageTable{a->import(remote), 1}[std::array{0}])));
  EXPECT_LT(resident_bytes(), before + size / 16);
  EXPECT_TRUE(holds(local.bytes().last(1), 1));
}

TEST_P(PagedTransfer, OneLocalTableServesAllPeers) {
  constexpr std::size_t count = 64;
  Guest& guest = add_peer();
  const Region pool = b->filled(Memory::allocated, count * page, 1);
  const PageTable here{pool, page};
  const Region at_a = a->memory(Memory::allocated, count * page);
  const Region at_guest = guest.memory(Memory::heap, count * page);
  const RemotePageTable to_a{b->import(at_a), page};
  const RemotePageTable to_guest{b->import(at_guest), page};
  std::vector<int> all(count);
  std::iota(all.rbegin(), all.rend(), 0);

  ASSERT_TRUE(succeeds(when_all(b->peer.put(here[all], to_a[all], Signal::note(1)),
                                guest.at_b.put(here[all], to_guest[all], Signal::note(2)))));
  EXPECT_EQ(must(a->worker.next_note()).id(), 1U);
  EXPECT_TRUE(holds(at_a.bytes(), 1));
  EXPECT_EQ(must(guest.worker.next_note()).id(), 2U);
  EXPECT_TRUE(holds(at_guest.bytes(), 1));
}

WEFT_ON_EVERY_LINK(PagedTransfer);

}  // namespace
}  // namespace weft::test
