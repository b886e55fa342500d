// What `weft perf` prints has the shape that scripts expect, and its columns agree with each other.
#include <gmock/gmock.h>

#include "apps/program.hpp"
#include "perf/curve.hpp"

namespace weft::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::MatchesRegex;
using ::testing::SizeIs;
using ::testing::StartsWith;

std::vector<std::string> printed_lines(const std::string& flags) {
  const Finished run = weft_command("perf --local -f -E sleep " + flags);
  EXPECT_TRUE(ran_cleanly(run));
  return split(run.out);
}

TEST(PerfOutput, CsvHasTheColumnsOfUcxInPlainDecimals) {
  EXPECT_THAT(printed_lines("-v -t tag_bw -n 100"),
              ElementsAre("iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr",
                          MatchesRegex("100(,[0-9]+\\.[0-9]+){7}")));
}

TEST(PerfOutput, LatencyBandwidthAndRateAgree) {
  for (const std::string test : {"tag_lat", "tag_bw", "get"}) {
    const auto columns = split(printed_lines("-v -s 4k -n 100 -t " + test).at(1), ',');
    const double latency_us = std::stod(columns.at(3));
    const double mib_per_s = std::stod(columns.at(5));
    const double messages_per_s = std::stod(columns.at(7));
    EXPECT_GT(std::stod(columns.at(1)), 0) << test;
    EXPECT_NEAR(latency_us * messages_per_s / 1e6, 1, 0.001) << test;
    EXPECT_NEAR(mib_per_s * 256 / messages_per_s, 1, 0.001) << test;
  }
}

TEST(PerfOutput, ThePercentileIsTheOneAskedFor) {
  EXPECT_THAT(printed_lines("-v -t tag_lat -n 10 -R 99.99").at(0), StartsWith("iterations,99.99_percentile_lat,"));
  auto least = json_fields(printed_lines("--json -t tag_lat -n 200 -R 0").at(0));
  EXPECT_LT(std::stod(least["percentile_latency_us"]), std::stod(least["latency_us"]));
}

TEST(PerfOutput, NoIterationsGiveZeros) {
  for (const std::string test : {"tag_lat", "tag_bw", "am_bw", "put_lat", "get", "fadd --verify"}) {
    EXPECT_THAT(printed_lines("-v -n 0 -t " + test).at(1), MatchesRegex("0(,0\\.0+){7}")) << test;
  }
}

TEST(PerfOutput, ASweepPutsTheSizeFirst) {
  EXPECT_THAT(printed_lines("-v --sweep -t tag_lat -s 4 -n 9"),
              ElementsAre(StartsWith("size,iterations,"), StartsWith("1,9,"), StartsWith("2,9,"), StartsWith("4,9,")));
}

TEST(PerfOutput, ASweepNeedsNeitherATestNorAServer) {
  const Finished run = weft_command("perf --sweep -E sleep -s 4 -n 9");
  ASSERT_TRUE(ran_cleanly(run));
  EXPECT_TRUE(run.out.starts_with("tag_bw, ")) << run.out;
}

TEST(PerfOutput, ASweepForPeopleEndsInItsCurve) {
  EXPECT_THAT(printed_lines("--sweep -t tag_bw -s 128k -n 9"),
              ::testing::IsSupersetOf({StartsWith("overall MiB/s"), StartsWith("     bytes   1 "),
                                       StartsWith("             * eager, shm ring, from 1"),
                                       StartsWith("             o rendezvous")}));
}

TEST(PerfOutput, TheCurvePutsEachPointAtItsValue) {
  using apps::perf::Scale;
  const std::vector<apps::perf::CurvePoint> points{{512, 1, "near"}, {1024, 10, "near"}, {2048, 100, "far"}};
  const auto logarithmic = split(draw_curve("us", Scale::logarithmic, points));
  EXPECT_EQ(logarithmic.at(1), "       100 |             o");
  EXPECT_EQ(logarithmic.at(9), "      10.0 |       *");
  EXPECT_EQ(logarithmic.at(17), "      1.00 | *");
  EXPECT_EQ(logarithmic.at(19), "     bytes   512   1k    2k");
  EXPECT_EQ(logarithmic.at(21), "             o far, from 2k");
  EXPECT_EQ(split(draw_curve("us", Scale::linear, points)).at(15), "           |       *");  // 1.6 rows up.
  for (const Scale scale : {Scale::linear, Scale::logarithmic}) {
    const std::vector<apps::perf::CurvePoint> nothing{{1, 0, "none"}};
    EXPECT_EQ(split(draw_curve("us", scale, nothing)).at(17), "         0 | *");
  }
}

TEST(PerfOutput, JsonIsOneObjectThatDescribesTheRun) {
  const auto lines = printed_lines("--json -t put_bw -s 1MiB -n 20");
  ASSERT_THAT(lines, SizeIs(1));
  const auto result = json_fields(lines[0]);
  EXPECT_EQ(result.at("size"), "1048576");
  EXPECT_EQ(result.at("warm_up"), "2");
  EXPECT_EQ(result.at("window"), "32");
  EXPECT_EQ(result.at("protocol"), "put");
  EXPECT_EQ(result.at("percentile"), "50.0");
  EXPECT_NEAR(std::stod(result.at("mib_per_s")), std::stod(result.at("messages_per_s")), 0.01);
}

TEST(PerfOutput, TheTableNamesTheTestAndTheProtocol) {
  EXPECT_THAT(printed_lines("-t tag_lat -n 10"), ElementsAre(StartsWith("tag_lat, 8 bytes, window 1, inline"),
                                                             HasSubstr("overall MiB/s"), HasSubstr("eager, shm ring")));
}

}  // namespace
}  // namespace weft::test
