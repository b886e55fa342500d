// When the frames of many transfers land past the caches.
#include "actors/transfer/cold_run.hpp"

#include <gtest/gtest.h>

namespace weft::detail {
namespace {

/// How many of 4,096 frames are streamed, if they go round `memory` bytes.
unsigned streamed_frames(ColdRun& run, std::size_t memory, bool has_pauses = false) {
  constexpr std::size_t size = 64 * kib;
  unsigned streamed = 0;
  for (std::size_t frame = 0; frame < 4096; ++frame) {
    const auto* place = reinterpret_cast<const std::byte*>(mib + frame * size % memory);
    streamed += run.add({place, size}, size, has_pauses) ? 1 : 0;
  }
  return streamed;
}

TEST(ColdRuns, BuffersThatFitTheCacheStayInIt) {
  for (const std::size_t memory : {64 * kib, 192 * kib, mib}) {
    ColdRun run;
    EXPECT_EQ(streamed_frames(run, memory), 0U) << memory;
  }
}

TEST(ColdRuns, AWalkThroughAPoolIsStreamedUntilBuffersAreUsedAgain) {
  ColdRun run;
  EXPECT_GT(streamed_frames(run, 512 * mib), 3800U);
  streamed_frames(run, mib);
  EXPECT_EQ(streamed_frames(run, mib), 0U);
}

TEST(ColdRuns, BytesThatTheProgramHasTimeToUseStayInTheCache) {
  ColdRun run;
  EXPECT_EQ(streamed_frames(run, 512 * mib, true), 0U);
}

}  // namespace
}  // namespace weft::detail
