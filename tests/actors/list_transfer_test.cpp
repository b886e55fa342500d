// Scatter-gather puts and reads move exactly the bytes that their elements name, however the list is cut up.
#include "support/freeze.hpp"
#include "support/transfer.hpp"

namespace weft::test {
namespace {

/// The most segments that either lane takes in one chunk.
constexpr std::size_t lane_list_limit = 1024;

using ListTransfer = ListPair;

TEST_P(ListTransfer, EveryElementLandsInItsOwnPlaceAndNowhereElse) {
  for_each_setting_and_way([&](const Way& way) {
    EXPECT_TRUE(Transfer(*a, *b, way, scattered(60, {1, 8, 0, 63, 4096, 2, 1000, 33 * KiB + 1, 7, 64})).run());
  });
}

TEST_P(ListTransfer, ElementsMayLieInDifferentRegionsOfEitherKindOnBothSides) {
  for_each_setting([&] {
    for (const Verb verb : all_verbs) {
      SCOPED_TRACE(name_of(verb));
      std::deque<Transfer> parts;
      std::vector<std::vector<Element>> lists;
      for (const Way& way : all_ways()) {
        if (way.verb != verb) continue;
        lists.push_back(parts.emplace_back(*a, *b, way, scattered(9, {5, 700, 40 * KiB})).elements());
      }
      // Each element is in other regions than the one before it.
      std::vector<Element> mixed;
      for (std::size_t i = 0; i < lists.front().size(); ++i) {
        for (const std::vector<Element>& list : lists) mixed.push_back(list[i]);
      }
      ASSERT_TRUE(succeeds(post(a->peer, verb, mixed)));
      for (const Transfer& part : parts) EXPECT_TRUE(part.arrived());
    }
  });
}

TEST_P(ListTransfer, OneSourceMayFeedManyElements) {
  for_each_way([&](const Way& way) {
    Layout layout = scattered(50, {300});
    for (Piece& piece : layout) (way.verb == Verb::put ? piece.local : piece.remote) = 11;
    EXPECT_TRUE(Transfer(*a, *b, way, layout).run());
  });
}

TEST_P(ListTransfer, TheAcceptingSideCanPostListsToo) {
  for_each_way([&](const Way& way) { EXPECT_TRUE(Transfer(*b, *a, way, scattered(40, {9, 32 * KiB})).run()); });
}

TEST_P(ListTransfer, ManyListsInFlightKeepApart) {
  for_each_setting([&] {
    std::deque<Transfer> transfers;
    for (const Way& way : all_ways()) {
      transfers.emplace_back(*a, *b, way, scattered(40, {3, 20 * KiB}));
      transfers.emplace_back(*b, *a, way, scattered(300, {24}));
    }
    std::vector<Future<void>> futures;
    futures.reserve(transfers.size());
    for (const Transfer& transfer : transfers) futures.push_back(transfer.start());
    ASSERT_TRUE(succeeds(when_all(std::move(futures))));
    for (const Transfer& transfer : transfers) EXPECT_TRUE(transfer.arrived());
  });
}

TEST_P(ListTransfer, ACounterMovesOnceAndOnlyAfterTheWholeListHas) {
  for_each_setting_and_way([&](const Way& way) {
    const Transfer transfer{*a, *b, way, scattered(lane_list_limit + 50, {8, 1500})};
    const Region counter = b->memory(way.remote, 8);
    Future<void> done = transfer.start(Signal::add(a->import(counter), 5));
    EXPECT_EQ(must(b->worker.wait_counter(counter, 1)), 5U);
    // The signal alone tells the target that it may use the data of a put, or reuse the source of a read.
    if (way.verb == Verb::put) {
      EXPECT_TRUE(transfer.arrived());
    } else {
      clear(transfer.source());
    }
    ASSERT_TRUE(succeeds(done));
    EXPECT_TRUE(transfer.arrived());
    settle();
    EXPECT_EQ(load_word(counter.bytes()), 5U);
  });
}

TEST_P(ListTransfer, AListDeliversOneNoteWithItsSender) {
  std::uint64_t request = 0;
  for_each_way([&](const Way& way) {
    const Transfer transfer{*a, *b, way, scattered(2 * lane_list_limit + 1, {200})};
    ASSERT_TRUE(succeeds(transfer.start(Signal::note(++request))));
    const Note note = must(b->worker.next_note());
    EXPECT_EQ(note.id(), request);
    EXPECT_TRUE(note.source == b->peer);
    EXPECT_TRUE(transfer.arrived());
  });
}

WEFT_ON_EVERY_LINK(ListTransfer);

// How a list is cut does not depend on how the worker is driven, so these larger cases run in one mode.
using ListCutting = ListPair;

TEST_P(ListCutting, ListsAroundTheLanesLimitArriveWhole) {
  for_each_setting_and_way([&](const Way& way) {
    for (const std::size_t count : {lane_list_limit - 1, lane_list_limit, lane_list_limit + 1, 2 * lane_list_limit}) {
      EXPECT_TRUE(Transfer(*a, *b, way, scattered(count, {8, 61})).run()) << count << " elements";
    }
  });
}

TEST_P(ListCutting, AMillionElementsArriveWhole) {
  const Layout layout = scattered(emulated ? 10'000 : sanitized ? 50'000 : 1'000'000, {8, 3});
  for (const char* packing : {"always", "never"}) {
    for (const Verb verb : all_verbs) {
      connect({{"packing", packing}});
      EXPECT_TRUE(Transfer(*a, *b, {verb}, layout).run()) << name_of(verb) << ", packing=" << packing;
    }
  }
  connect({});
  for (const Verb verb : all_verbs) {
    EXPECT_TRUE(Transfer(*a, *b, {verb, Memory::allocated, Memory::allocated}, layout).run()) << name_of(verb);
  }
}

TEST_P(ListCutting, ElementsLongerThanTheLanesLargestFrameAreCut) {
  const std::size_t frame = (lane() == "verbs" ? 16 : lane() == "shm" ? 64 : 128) * KiB;
  const Layout layout = scattered(6, {frame - 1, frame, 1, frame + 1, (sanitized ? 3 : 33) * frame + 5, 2});
  for_each_setting_and_way([&](const Way& way) { EXPECT_TRUE(Transfer(*a, *b, way, layout).run()); });
}

TEST_P(ListCutting, ALaneThatFillsUpInMidListResumesAtTheRightByte) {
  // Prime sizes, so that the lane fills inside an element; and in all more than a ring or a socket holds.
  const Layout layout = scattered(sanitized || emulated ? 500 : 1500, {10'007, 13, 30'011});
  for_each_setting([&] {
    for (const Verb verb : all_verbs) {
      SCOPED_TRACE(name_of(verb));
      const Transfer transfer{*a, *b, {verb}, layout};
      Future<void> done = transfer.start();
      // Each side in turn runs alone until it is stuck.
      for (const Side* side : {a.get(), b.get(), a.get(), b.get()}) {
        for (int turn = 0; turn < 200; ++turn) side->worker.progress();
      }
      ASSERT_TRUE(succeeds(done));
      EXPECT_TRUE(transfer.arrived());
    }
  });
}

WEFT_ON_LINKS(ListCutting, links(Mode::inline_progress));

using ListPosting = ListPair;

TEST_P(ListPosting, ReturnsWithoutWaitingForTheDataToMove) {
  for_each_way([&](const Way& way) {
    const Transfer transfer{*a, *b, way, scattered(64, {16 * KiB})};
    Future<void> done;
    {
      const Freeze initiator{a->worker};
      const Freeze target{b->worker};
      done = transfer.start();
      EXPECT_FALSE(done.ready());
      EXPECT_TRUE(untouched(transfer.destination()));
    }
    ASSERT_TRUE(succeeds(done));
    EXPECT_TRUE(transfer.arrived());
  });
}

WEFT_ON_LINKS(ListPosting, links(Mode::threaded));

}  // namespace
}  // namespace weft::test
