// A broken invariant ends the process in every build, and says where.
#include "engine/support/assert.hpp"

#include <gtest/gtest.h>

namespace {

TEST(AssertDeathTest, NamesTheConditionAndItsPlace) {
  const int chunks_in_flight = -1;
  EXPECT_DEATH(WEFT_ASSERT(chunks_in_flight >= 0), "assert_test.cpp:[0-9]+: `chunks_in_flight >= 0` does not hold");
}

}  // namespace
