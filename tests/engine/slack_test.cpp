// When a reader pauses. How long a pause lasts is for the benchmarks.
#include "engine/slack.hpp"

#include <gtest/gtest.h>

namespace weft::detail {
namespace {

int pauses_in(int reads, std::size_t items_each, bool is_answering) {
  Slack slack;
  int pauses = 0;
  for (int read = 0; read < reads; ++read) {
    slack.on_read(items_each, true);
    pauses += slack.has_paused() ? 1 : 0;
    if (is_answering) slack.put_off();
  }
  return pauses;
}

TEST(Slack, AStreamIsPausedForEachTime) { EXPECT_GE(pauses_in(1000, 100, false), 997); }
TEST(Slack, LoneItemsAreHardlyEverPausedFor) { EXPECT_LE(pauses_in(100'000, 1, false), 20); }
TEST(Slack, AReaderThatAnswersNeverPauses) { EXPECT_EQ(pauses_in(100'000, 100, true), 0); }

TEST(Slack, AnEndedPauseIsOver) {
  Pause pause;
  pause.begin(UINT64_MAX);
  EXPECT_TRUE(pause.is_on());
  pause.end();
  EXPECT_FALSE(pause.is_on());
}

}  // namespace
}  // namespace weft::detail
