// When a reader pauses. How long a pause lasts is for the benchmarks.
#include "engine/runtime/consumer_backoff.hpp"

#include <gtest/gtest.h>

namespace weft::detail {
namespace {

int pauses_in(int reads, std::size_t items_each, bool is_answering) {
  ConsumerBackoff backoff;
  int pauses = 0;
  for (int read = 0; read < reads; ++read) {
    backoff.on_read(items_each, true);
    pauses += backoff.has_paused() ? 1 : 0;
    if (is_answering) backoff.put_off();
  }
  return pauses;
}

TEST(ConsumerBackoff, AStreamIsPausedForEachTime) { EXPECT_GE(pauses_in(1000, 100, false), 997); }
TEST(ConsumerBackoff, LoneItemsAreHardlyEverPausedFor) { EXPECT_LE(pauses_in(100'000, 1, false), 20); }
TEST(ConsumerBackoff, AReaderThatAnswersNeverPauses) { EXPECT_EQ(pauses_in(100'000, 100, true), 0); }

TEST(ConsumerBackoff, AnEndedPauseIsOver) {
  Pause pause;
  pause.begin(UINT64_MAX);
  EXPECT_TRUE(pause.is_on());
  pause.end();
  EXPECT_FALSE(pause.is_on());
}

}  // namespace
}  // namespace weft::detail
