// Who posts from a kernel of `weft perf`, on which channel, and which posts take a request.
#include <gmock/gmock.h>

#include <array>
#include <set>
#include <vector>

#include "perf/posting.hpp"

namespace weft::test {
namespace {

using apps::perf::ChannelChoice;
using apps::perf::Level;
using apps::perf::Posting;

TEST(PerfPosters, AreNumberedThroughTheGridWithoutGaps) {
  for (const auto& [level, count] :
       {std::pair{Level::thread, 210U}, {Level::warp, 9}, {Level::block, 3}, {Level::grid, 1}}) {
    const Posting posting{.level = level, .threads = 70, .blocks = 3};
    std::set<std::uint32_t> ids;
    for (std::uint32_t thread = 0; thread < 210; ++thread) ids.insert(posting.poster_of(thread / 70, thread % 70));
    EXPECT_EQ(posting.posters(), count);
    EXPECT_EQ(ids.size(), count);
    EXPECT_EQ(*ids.rbegin(), count - 1);
  }
}

TEST(PerfPosters, AWarpNeverSpansTwoBlocks) {
  const Posting posting{.level = Level::warp, .threads = 40, .blocks = 2};
  EXPECT_THAT((std::array{posting.poster_of(0, 31), posting.poster_of(0, 32), posting.poster_of(0, 39),
                          posting.poster_of(1, 0), posting.poster_of(1, 31)}),
              ::testing::ElementsAre(0, 1, 1, 2, 2));
}

/// Out of 16 channels, for 1,600 operations.
std::vector<std::uint32_t> channels_taken(ChannelChoice choice, std::uint64_t seed, std::uint32_t poster) {
  const Posting posting{.channel_choice = choice, .seed = seed};
  std::vector<std::uint32_t> channels(1600);
  for (std::size_t iteration = 0; iteration < channels.size(); ++iteration) {
    channels[iteration] = posting.channel(poster, iteration) % 16;
  }
  return channels;
}

TEST(PerfChannels, SingleIsZeroAndPerThreadIsThePostersId) {
  EXPECT_THAT(channels_taken(ChannelChoice::single, 9, 5), ::testing::Each(0));
  EXPECT_THAT(channels_taken(ChannelChoice::per_thread, 9, 5), ::testing::Each(5));
  EXPECT_EQ(Posting{.channel_choice = ChannelChoice::per_thread}.channel(70'000, 3), 70'000);
}

TEST(PerfChannels, RandomDrawsRepeatOnlyForTheSameSeedAndPoster) {
  const auto drawn = channels_taken(ChannelChoice::random, 7, 2);
  const auto agreements = [&](std::uint64_t seed, std::uint32_t poster, std::size_t shift = 0) {
    const auto others = channels_taken(ChannelChoice::random, seed, poster);
    int count = 0;
    for (std::size_t at = shift; at < drawn.size(); ++at) count += drawn[at] == others[at - shift] ? 1 : 0;
    return count;
  };
  EXPECT_EQ(agreements(7, 2), 1600);
  // By chance, one in 16 agrees.
  for (const int count : {agreements(8, 2), agreements(7, 3), agreements(7, 3, 1), agreements(7, 2, 1)}) {
    EXPECT_NEAR(count, 100, 40);
  }
}

TEST(PerfChannels, RandomDrawsUseAllChannelsAlike) {
  for (const std::uint64_t seed : {0, 1, 12345}) {
    const Posting posting{.channel_choice = ChannelChoice::random, .seed = seed};
    std::array<int, 16> over_time{};
    std::array<int, 16> over_posters{};
    for (std::uint32_t draw = 0; draw < 1600; ++draw) {
      ++over_time.at(posting.channel(0, draw) % 16);
      ++over_posters.at(posting.channel(draw, 0) % 16);
    }
    const auto even = ::testing::Each(::testing::AllOf(::testing::Gt(60), ::testing::Lt(140)));
    EXPECT_THAT(over_time, even);
    EXPECT_THAT(over_posters, even);
  }
}

TEST(PerfFlowWindow, EndsWhenFullAndWithTheFinalPost) {
  const auto ends = [](std::uint32_t size, int posts) {
    apps::perf::FlowWindow window{size};
    std::string marks;
    for (int post = 1; post <= posts; ++post) marks += window.ends_with_next(post == posts) ? '!' : '.';
    return marks;
  };
  EXPECT_EQ(ends(4, 8), "...!...!");
  EXPECT_EQ(ends(4, 10), "...!...!.!");
  EXPECT_EQ(ends(1, 3), "!!!");
  EXPECT_EQ(ends(100, 3), "..!");
}

}  // namespace
}  // namespace weft::test
