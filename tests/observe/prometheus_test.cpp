// The text for Prometheus keeps the format's rules, and says what the snapshot does.
#include <gmock/gmock.h>

#include <map>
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

TEST_P(Prometheus, HasAWorkersTotalsOrOneEndpoints) {
  const Endpoint twin = must(a->worker.connect(listener.address()));
  ASSERT_TRUE(delivers(a->peer, b->worker));
  ASSERT_TRUE(delivers(twin, b->worker));
  const std::string eager = R"(kind="send",lane=")" + lane() + R"(",protocol="eager")";
  const std::string routed = eager + R"(,route=")" + frames_route(lane()) + "\"} ";

  const std::string page = prometheus_text(a->worker.metrics());
  expect_exposition_format(page);
  EXPECT_THAT(page, AllOf(HasSubstr("\nweft_operations_total{" + routed + "2\n"),
                          HasSubstr("\nweft_operation_bytes_total{" + routed + "200\n"),
                          HasSubstr("\nweft_operation_duration_seconds_count{" + eager + "} 2\n"),
                          HasSubstr("\nweft_open_endpoints 2\n"), Not(HasSubstr("weft_endpoint_"))));
  const std::string of_twin = prometheus_text(twin.metrics(), {{"peer", "twin"}});
  expect_exposition_format(of_twin);
  EXPECT_THAT(of_twin, AllOf(HasSubstr("\nweft_endpoint_operations_total{peer=\"twin\"," + routed + "1\n"),
                             Not(HasSubstr("weft_operations_total"))));

  const std::string both = prometheus_text(std::array{a->worker.metrics(), b->worker.metrics()});
  expect_exposition_format(both);
  EXPECT_THAT(both, HasSubstr("\nweft_received_messages_total{worker=\"1\"} 4\n"));
}

TEST_P(Prometheus, PeersThatComeAndGoAddNoSeriesAndLowerNoCounter) {
  const Settings one_way{{"rendezvous_protocol", "fragments"}, {"packing", "never"}};
  connect(one_way);
  const Region pool = b->memory(Memory::allocated, large_size);
  std::map<std::string, double> series;
  const auto scrape = [&] {
    std::istringstream lines{prometheus_text(b->worker.metrics())};
    std::size_t count = 0;
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with('#')) continue;
      ++count;
      const std::string name = line.substr(0, line.rfind(' '));
      const double value = std::stod(line.substr(name.size()));
      const double before = std::exchange(series[name], value);
      const bool is_gauge = name.find("_total") == std::string::npos && name.find("_seconds") == std::string::npos;
      EXPECT_TRUE(is_gauge || value >= before) << line << " was " << before;
      EXPECT_THAT(name, Not(::testing::ContainsRegex(":[0-9]|peer=|endpoint=|route=\"\"")));
    }
    EXPECT_EQ(count, series.size()) << "a series has gone";
  };
  for (std::uint64_t round = 1; round <= 6; ++round) {
    {
      Side client{on_lane(one_way), mode()};
      client.peer = must(client.worker.connect(listener.address()));
      const Endpoint at_b = must(listener.accept());
      ASSERT_TRUE(delivers(client.peer, b->worker));
      const Region source = client.memory(Memory::allocated, large_size);
      must(at_b.read(pool, b->import(source)));
      scrape();
      must(at_b.close());
      scrape();
    }
    ASSERT_TRUE(eventually([&] { return b->worker.metrics().endpoints.size() == 1; }));
    scrape();
    std::uint64_t on_rails = 0;
    for (const PathMetrics& rail : b->worker.metrics().rails) on_rails += rail.bytes;
    EXPECT_GE(on_rails, round * large_size);
  }
  EXPECT_LT(series.size(), 160U);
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

TEST(PrometheusText, KeepsAnyTextButBytesThatAreNotUtf8) {
  EXPECT_THAT(prometheus_text(Metrics{}, {{"site", "Zürich\t{東京} \xff."}}),
              HasSubstr("{site=\"Zürich\t{東京} \uFFFD.\"} 0\n"));
}

TEST(PrometheusText, RefusesALabelThatWouldSpoilThePage) {
  for (const std::string name : {"", "1st", "a-b", "__name__", "lane", "le", "site"}) {
    EXPECT_TRUE(fails(attempt([&] { return prometheus_text(Metrics{}, {{name, "x"}, {"site", "y"}}); }),
                      Errc::invalid_argument, '"' + name + '"'));
  }
}

}  // namespace
}  // namespace weft::test
