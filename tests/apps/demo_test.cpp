// `weft demo`, and the first example.
#include <gmock/gmock.h>

#include "apps/program.hpp"
#include "support/lanes.hpp"

namespace weft::test {
namespace {

using ::testing::Contains;
using ::testing::MatchesRegex;

auto has_row(const std::string& lane, const std::string& job, const std::string& protocol, const std::string& route) {
  return Contains(MatchesRegex(lane + " +" + job + " +" + protocol + " +" + route + " +[0-9]+\\.[0-9]+ GB/s"));
}

TEST(Demo, RunsEachJobOnEachLane) {
  const Finished run = weft_command("demo --small");
  ASSERT_TRUE(ran_cleanly(run));
  const auto lines = split(run.out);
  for (const std::string& lane : all_lanes()) {
    EXPECT_THAT(lines, has_row(lane, "KV cache, 128 x 32 KiB \\+ signal", "put", lane + " .*"));
    EXPECT_THAT(lines, has_row(lane, "message, 16 MiB", "rendezvous [a-z]+", lane + " .*"));
    EXPECT_THAT(lines, has_row(lane, "remote block, 16 MiB", "read", lane + " .*"));
  }
  EXPECT_EQ(lines.back(), "Every byte was verified.");
}

TEST(Demo, ReportsTheWayThatWasReallyTaken) {
  for (const std::string protocol : {"direct", "read", "fragments"}) {
    const Finished run = weft_command("demo --small", {"WEFT_RENDEZVOUS_PROTOCOL=" + protocol, "WEFT_PATHS=3"});
    ASSERT_TRUE(ran_cleanly(run));
    EXPECT_THAT(split(run.out), has_row("tcp", "message, 16 MiB", "rendezvous " + protocol, "tcp .*"));
    EXPECT_THAT(split(run.out), has_row("tcp", "remote block, 16 MiB", "read", "tcp 3 paths"));
  }
}

TEST(Hello, GreetsOnEachLane) {
  for (const std::string& lane : all_lanes()) {
    const Finished run = Program{WEFT_HELLO, "", {"WEFT_TRANSPORTS=" + lane}}.finish();
    EXPECT_TRUE(ran_cleanly(run));
    EXPECT_EQ(run.out, "request 42: hello, weft\n");
  }
}

}  // namespace
}  // namespace weft::test
