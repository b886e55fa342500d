// The text for Prometheus keeps the format's rules, and says what the snapshot does.
#include <gmock/gmock.h>

#include <set>
#include <sstream>

#include "support/traffic.hpp"

namespace weft::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::MatchesRegex;
using ::testing::Not;
using ::testing::StartsWith;

/// Each family is declared once, before its samples, and no series comes twice.
void expect_exposition_format(const std::string& page) {
  const std::string label = R"([a-z_]+="([^"\\]|\\["\\n])*")";
  const auto is_sample = MatchesRegex("weft_[a-z_]+(\\{" + label + "(," + label + ")*\\})? [0-9][0-9.e+-]*");
  std::set<std::string> seen;
  std::string family = "none yet";
  std::istringstream lines{page};
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("# HELP weft_")) continue;
    const std::string name = line.substr(0, line.rfind(' '));
    EXPECT_TRUE(seen.insert(name).second) << line;
    if (line.starts_with("# TYPE ")) {
      family = name.substr(7);
      EXPECT_EQ(line.ends_with(" counter"), family.ends_with("_total")) << line;
    } else {
      EXPECT_THAT(line, AllOf(StartsWith(family), is_sample));
    }
  }
  EXPECT_TRUE(page.ends_with('\n'));
}

using Prometheus = Pair;

TEST_P(Prometheus, HasAWorkersTotalsAndEachEndpointAlsoIfTwoShareAName) {
  const Endpoint twin = must(a->worker.connect(listener.address()));
  ASSERT_TRUE(delivers(a->peer, b->worker));
  ASSERT_TRUE(delivers(twin, b->worker));
  const std::string eager =
      R"(kind="send",lane=")" + lane() + R"(",protocol="eager",route=")" + frames_route(lane()) + "\"} ";
  const std::string of_twin = "peer=\"" + twin.name() + R"(",endpoint="2",)" + eager;

  const std::string page = prometheus_text(a->worker.metrics());
  expect_exposition_format(page);
  EXPECT_THAT(page, AllOf(HasSubstr("\nweft_operations_total{" + eager + "2\n"),
                          HasSubstr("\nweft_operation_bytes_total{" + eager + "200\n"),
                          HasSubstr("\nweft_endpoint_operation_duration_seconds_count{" + of_twin + "1\n"),
                          HasSubstr("\nweft_open_endpoints 2\n")));
  EXPECT_THAT(prometheus_text(twin.metrics()), AllOf(HasSubstr("\nweft_endpoint_operations_total{" + of_twin + "1\n"),
                                                     Not(HasSubstr("weft_operations_total"))));

  const std::string both = prometheus_text(std::array{a->worker.metrics(), b->worker.metrics()});
  expect_exposition_format(both);
  EXPECT_THAT(both, HasSubstr("\nweft_received_messages_total{worker=\"1\"} 4\n"));
}

WEFT_ON_LINKS(Prometheus, links(Mode::inline_progress));

TEST(PrometheusText, BucketsAddUpInSecondsAndLabelsAreEscaped) {
  Metrics metrics;
  LatencyHistogram& latency = metrics.operations.emplace_back().latency;
  latency.buckets.front() = 2;
  latency.buckets[15] = 3;
  latency.buckets.back() = 1;
  latency.count = 6;
  latency.sum_seconds = 90.5;
  metrics.failures = {{Errc::peer_lost, 7}};
  const std::string page = prometheus_text(metrics, {{"site", "a\"b\\c\nd"}});
  expect_exposition_format(page);
  for (const char* part :
       {"le=\"3.2e-08\"} 2\n", "le=\"0.000524288\"} 2\n", "le=\"0.001048576\"} 5\n", "le=\"+Inf\"} 6\n", "\"} 90.5\n",
        R"(weft_failures_total{site="a\"b\\c\nd",code="peer lost"} 7)"}) {
    EXPECT_THAT(page, HasSubstr(part));
  }
}

TEST(PrometheusText, RefusesALabelThatWouldSpoilThePage) {
  for (const std::string name : {"", "1st", "a-b", "__name__", "lane", "le", "site"}) {
    EXPECT_TRUE(fails(attempt([&] { return prometheus_text(Metrics{}, {{name, "x"}, {"site", "y"}}); }),
                      Errc::invalid_argument, '"' + name + '"'));
  }
}

}  // namespace
}  // namespace weft::test
