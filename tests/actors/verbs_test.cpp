// A run of the suites over verbs means something only if the cards really carry its data.
#include "support/traffic.hpp"
#include "support/transfer.hpp"

#include <algorithm>
#include <map>

namespace weft::test {
namespace {

using VerbsLane = Pair;

TEST_P(VerbsLane, CarriesTheDataOnEveryRailAndNoneOverTcp) {
  ASSERT_TRUE(delivers(a->peer, b->worker));
  for (const Verb verb : all_verbs) EXPECT_TRUE(Transfer(*a, *b, {verb}, one_block(4 * long_size)).run());

  const Metrics metrics = a->peer.metrics();
  EXPECT_GT(metrics.rdma.work_requests, 0U);
  EXPECT_EQ(metrics.fallbacks, 0U) << a->peer.explain();
  EXPECT_EQ(used(metrics, "", "tcp").bytes, 0U) << describe(metrics);
  std::map<std::string, std::uint64_t> bytes_by_rail;
  for (const PathMetrics& path : metrics.paths) {
    EXPECT_EQ(path.lane, "verbs");
    bytes_by_rail[path.rail] += path.bytes;
  }
  EXPECT_GE(bytes_by_rail.size(), emulated ? 2U : 1U) << describe(metrics);
  for (const auto& [rail, bytes] : bytes_by_rail) EXPECT_GT(bytes, 0U) << rail;
}

WEFT_ON_LINKS(VerbsLane, with_verbs ? links("verbs") : std::vector<Link>{});
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(VerbsLane);

TEST(VerbsPort, IsUsableForTheSuites) {
  if (!with_verbs) GTEST_SKIP() << "the cases on verbs need an RDMA card or emulated guests: see ./run test-rdma";
  const Context context;
  const auto transports = context.transports();
  const auto verbs = std::ranges::find(transports, "verbs", &TransportInfo::name);
  ASSERT_NE(verbs, transports.end());
  EXPECT_TRUE(verbs->usable) << ::testing::PrintToString(verbs->details);
}

}  // namespace
}  // namespace weft::test
