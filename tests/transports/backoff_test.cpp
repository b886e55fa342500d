// The pauses between the dials of a socket or a rail.
#include "transports/net/backoff.hpp"

#include <gtest/gtest.h>

namespace weft::detail {
namespace {

using namespace std::chrono_literals;

TEST(RedialBackoff, DoublesUpToTenSeconds) {
  RedialBackoff backoff;
  for (auto expected = 10ms; expected < 10s; expected *= 2) EXPECT_EQ(backoff.on_failure({}), expected);
  EXPECT_EQ(backoff.on_failure({}), 10s);
  EXPECT_EQ(backoff.on_failure({}), 10s);
}

TEST(RedialBackoff, IsResetOnlyByAConnectionThatLasted) {
  const Clock::time_point start{1h};
  RedialBackoff backoff;
  EXPECT_EQ(backoff.on_failure(start), 10ms);
  backoff.on_connected(start);
  EXPECT_EQ(backoff.on_failure(start + 900ms), 20ms);
  backoff.on_connected(start + 1s);
  EXPECT_EQ(backoff.on_failure(start + 3s), 10ms);
  EXPECT_EQ(backoff.on_failure(start + 9s), 20ms);
}

}  // namespace
}  // namespace weft::detail
