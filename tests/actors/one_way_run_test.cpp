// Which small messages make a worker move bulk data in small steps.
#include "actors/message/one_way_run.hpp"

#include <gtest/gtest.h>

namespace weft::detail {
namespace {

constexpr std::uint64_t soon_ns = 50'000, much_later_ns = 20'000'000;

TEST(OneWayRuns, RequestsThatGetRepliesAreUrgent) {
  OneWayRun run;
  for (std::uint64_t i = 1; i < 100; ++i) EXPECT_TRUE(run.is_urgent(i, i * soon_ns)) << i;
}

TEST(OneWayRuns, RareMessagesAreUrgentWithoutAReply) {
  OneWayRun run;
  for (std::uint64_t i = 1; i < 100; ++i) EXPECT_TRUE(run.is_urgent(0, i * much_later_ns)) << i;
}

TEST(OneWayRuns, OnlyTheFirstOfManyStreamsHurriesTheWorker) {
  OneWayRun run;
  unsigned urgent = 0;
  for (std::uint64_t stream = 1; stream < 5; ++stream) {
    for (std::uint64_t i = 0; i < 100; ++i)
      urgent += run.is_urgent(stream, stream * much_later_ns + i * soon_ns) ? 1 : 0;
  }
  EXPECT_EQ(urgent, 1U);
  run.is_urgent(5, 6 * much_later_ns);
  EXPECT_TRUE(run.is_urgent(6, 6 * much_later_ns + soon_ns));
}

TEST(OneWayRuns, ALongStreamOutlastsTwoStallsAndNoMore) {
  OneWayRun run;
  for (std::uint64_t i = 0; i < 100'000; ++i) run.is_urgent(0, i);
  EXPECT_FALSE(run.is_urgent(0, much_later_ns));
  EXPECT_FALSE(run.is_urgent(0, 2 * much_later_ns));
  EXPECT_TRUE(run.is_urgent(0, 3 * much_later_ns));
}

}  // namespace
}  // namespace weft::detail
