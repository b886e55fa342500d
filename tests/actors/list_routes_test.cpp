// What a list costs: neighbours are merged, tiny elements are packed, and the rest goes by the lane's own lists.
#include "support/transfer.hpp"

namespace weft::test {
namespace {

/// `count` pieces of `size` bytes, each side with its own stride.
Layout strided(std::size_t count, std::size_t size, std::size_t local_stride, std::size_t remote_stride) {
  Layout layout;
  for (std::size_t i = 0; i < count; ++i) layout.push_back({i * local_stride, i * remote_stride, size});
  return layout;
}

class ListMerging : public ListPair {
 protected:
  std::uint64_t segments_of(const Way& way, const Layout& layout) {
    const std::uint64_t before = a->peer.metrics().list_segments;
    EXPECT_TRUE(Transfer(*a, *b, way, layout).run());
    return a->peer.metrics().list_segments - before;
  }
};

TEST_P(ListMerging, NeighboursContiguousOnBothSidesBecomeOneSegment) {
  for_each_setting_and_way([&](const Way& way) { EXPECT_EQ(segments_of(way, strided(3000, 24, 24, 24)), 1U); });
}

TEST_P(ListMerging, NeighboursContiguousOnOneSideOnlyStayApart) {
  for_each_way([&](const Way& way) {
    EXPECT_EQ(segments_of(way, strided(100, 24, 24, 25)), 100U);
    EXPECT_EQ(segments_of(way, strided(100, 24, 25, 24)), 100U);
  });
}

TEST_P(ListMerging, EachContiguousStretchBecomesItsOwnSegment) {
  const Layout layout{{0, 500, 10}, {10, 510, 90}, {100, 600, 1}, {200, 0, 50}, {250, 50, 7}, {257, 300, 8}};
  for_each_way([&](const Way& way) { EXPECT_EQ(segments_of(way, layout), 3U); });
}

TEST_P(ListMerging, OffsetsThatLineUpInDifferentRegionsStayApart) {
  for_each_way([&](const Way& way) {
    const Transfer first{*a, *b, way, {{0, 0, 64}}};
    const Transfer second{*a, *b, way, {{64, 64, 64}}};
    const std::array list{first.elements()[0], second.elements()[0]};
    const std::uint64_t before = a->peer.metrics().list_segments;
    ASSERT_TRUE(succeeds(post(a->peer, way.verb, list)));
    EXPECT_EQ(a->peer.metrics().list_segments - before, 2U);
    EXPECT_TRUE(first.arrived());
    EXPECT_TRUE(second.arrived());
  });
}

WEFT_ON_LINKS(ListMerging, links(Mode::inline_progress));

class ListRoutes : public ListPair {
 protected:
  /// Whether the whole list is counted under a route that starts with these words.
  bool goes_by(std::string_view route, const Way& way, const Layout& layout) {
    const auto bytes = [&] { return used(a->peer.metrics(), name_of(way.verb), route).bytes; };
    const std::uint64_t before = bytes();
    EXPECT_TRUE(Transfer(*a, *b, way, layout).run());
    return bytes() - before == total_size(layout);
  }
  static std::string packed() { return frames_route(lane()); }
  [[nodiscard]] std::string routes() const { return describe(a->peer.metrics()); }

  const Layout tiny = scattered(4000, {8});
  const Layout large = scattered(4, {emulated ? 256 * KiB : MiB});
};

TEST_P(ListRoutes, TinyElementsArePacked) {
  for (const Verb verb : all_verbs) EXPECT_TRUE(goes_by(packed(), {verb}, tiny)) << routes();
}

TEST_P(ListRoutes, LargeElementsGoStraightBetweenTheBuffers) {
  if (lane() == "verbs") connect({{"max_rails", "1"}});
  const std::string route = lane() == "shm" ? "shm mapped" : lane() + " 2 paths";
  for (const Verb verb : all_verbs) {
    EXPECT_TRUE(goes_by(route, {verb, Memory::allocated, Memory::allocated}, large)) << routes();
  }
}

TEST_P(ListRoutes, PackingCanBeForcedOnLargeElements) {
  connect({{"packing", "always"}});
  for (const Verb verb : all_verbs) EXPECT_TRUE(goes_by(packed(), {verb}, large)) << routes();
}

TEST_P(ListRoutes, PackingCanBeForbiddenForTinyElements) {
  connect({{"packing", "never"}, {"shm_copy", "pull"}});
  for (const Verb verb : all_verbs) EXPECT_TRUE(goes_by(lane(), {verb}, tiny)) << routes();
  EXPECT_EQ(used(a->peer.metrics(), "", packed()).bytes, 0U) << routes();
}

WEFT_ON_LINKS(ListRoutes, links(Mode::inline_progress));

using ShmListRoutes = ListRoutes;

TEST_P(ShmListRoutes, ASettingChoosesHowHeapMemoryIsCopied) {
  connect({{"shm_copy", "ring"}});
  for (const Verb verb : all_verbs) EXPECT_TRUE(goes_by("shm ring", {verb}, large)) << routes();
  connect({{"shm_copy", "pull"}});
  EXPECT_TRUE(goes_by("shm pull", {Verb::read}, large)) << routes();
  EXPECT_FALSE(goes_by("shm ring", {Verb::put}, large)) << routes();
}

TEST_P(ShmListRoutes, BothCoresCopyHeapMemoryOnceMuchIsUnderWay) {
  constexpr std::size_t count = 16, size = 128 * KiB;
  for (const Verb verb : all_verbs) {
    EXPECT_TRUE(goes_by("shm ring", {verb}, large)) << routes();
  }
  const std::uint64_t before = used(a->peer.metrics(), "read", "shm ring").bytes;
  const Transfer reads{*a, *b, {Verb::read}, strided(count, size, size, size)};
  std::vector<Future<>> futures;
  must(a->worker.run([&] {
    for (const Element& element : reads.elements()) futures.push_back(a->peer.read(element.local, element.remote));
  }));
  for (Future<>& future : futures) must(std::move(future));
  EXPECT_TRUE(reads.arrived());
  EXPECT_GE(used(a->peer.metrics(), "read", "shm ring").bytes - before, (count - 2) * size) << routes();
}

TEST_P(ShmListRoutes, ALongListOfOddSizesArrivesWholeThroughTheRingWhileThatTriesBothKindsOfStore) {
  const Layout layout = scattered(400, {70'001, 3, 1025, 4097});  // Over 100 frames, so past the first trial.
  for (const Verb verb : all_verbs) {
    connect({{"shm_copy", "ring"}});
    EXPECT_TRUE(goes_by("shm ring", {verb}, layout)) << routes();
  }
}

WEFT_ON_LINKS(ShmListRoutes, links("shm"));

}  // namespace
}  // namespace weft::test
