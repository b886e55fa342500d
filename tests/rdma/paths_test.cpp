// Rails and queue pairs by the settings and hints, and what each queue pair's packets are marked with.
#include "rdma/support/verbs_pair.hpp"
#include "support/scratch_folder.hpp"

#include <set>

namespace weft::test {
namespace {

using ::testing::ElementsAre;
using ::testing::SizeIs;

auto rail_with(const auto& name, const auto& number) { return ::testing::Pair(name, number); }

using QueuePairs = VerbsPair;

TEST_P(QueuePairs, ALargeReadUsesTwoRailsAndASmallOneOnePath) {
  if (ports.size() < 2) GTEST_SKIP() << "this machine has one RDMA port";
  connect_rails({{"packing", "never"}});
  EXPECT_TRUE(Transfer(*a, *b, {Verb::read}, one_block(16 * KiB)).run());
  EXPECT_EQ(paths_used(a->peer.metrics()), 1U);
  EXPECT_EQ(used(a->peer.metrics(), "read", "verbs 1 path").bytes, 16 * KiB) << describe(a->peer.metrics());

  EXPECT_TRUE(Transfer(*a, *b, {Verb::read}, one_block(2 * MiB)).run());
  const Metrics metrics = a->peer.metrics();
  EXPECT_THAT(queue_pairs_up(metrics), AllOf(SizeIs(2), Each(rail_with(::testing::_, ::testing::Ge(2U)))));
  EXPECT_THAT(bytes_by_rail(metrics), SizeIs(2)) << describe(metrics);
  for (const auto& [rail, paths] : queue_pairs_up(metrics)) EXPECT_THAT(a->peer.explain(), HasSubstr(rail));
}

TEST_P(QueuePairs, ExplicitCountsOfRailsAndPathsWin) {
  for (const std::size_t paths : {1, 3}) {
    connect_rails({{"max_rails", "1"}, {"paths", std::to_string(paths)}}, 1);
    EXPECT_TRUE(Transfer(*a, *b, {Verb::read}, one_block(2 * MiB)).run());
    const Metrics metrics = a->peer.metrics();
    EXPECT_THAT(queue_pairs_up(metrics), ElementsAre(rail_with(::testing::_, paths)));
    EXPECT_EQ(paths_used(metrics), paths) << describe(metrics);
  }
}

TEST_P(QueuePairs, APortIsChosenByItsNameItsDeviceOrItsInterface) {
  const RdmaPort& port = ports.back();
  std::vector names{port.name()};
  if (port.limits.phys_port_cnt == 1) names.push_back(port.device);
  if (port.interface()) names.push_back(*port.interface());
  for (const std::string& name : names) {
    connect_rails({{"net_devices", name}}, 1);
    EXPECT_TRUE(puts_and_reads()) << name;
    EXPECT_THAT(queue_pairs_up(a->peer.metrics()), ElementsAre(::testing::Key(port.name()))) << name;
  }
}

TEST_P(QueuePairs, WithFourReadPathsSizePicksTheReadAndPutsStayOnTwo) {
  ScratchFolder folder;
  const std::string hints = "[wide]\nname = " + ports[0].device + "\npaths = 2\nread_paths = 4\nmin_chunk = 32 KiB\n";
  connect_rails({{"hints_file", folder.write("hints", hints)}, {"net_devices", ports[0].name()}}, 1);
  EXPECT_THAT(queue_pairs_up(a->peer.metrics()), ElementsAre(rail_with(ports[0].name(), 4U)));

  EXPECT_TRUE(Transfer(*a, *b, {Verb::put}, one_block(2 * MiB)).run());
  EXPECT_EQ(paths_used(a->peer.metrics()), 2U) << describe(a->peer.metrics());

  for (std::size_t size = 64 * KiB; size <= 2 * MiB; size *= 2) {
    EXPECT_TRUE(Transfer(*b, *a, {Verb::read}, one_block(size)).run());
  }
  const Metrics metrics = b->peer.metrics();
  const ProtocolMetrics two = used(metrics, "read", "verbs 2 paths");
  const ProtocolMetrics four = used(metrics, "read", "verbs 4 paths");
  EXPECT_GT(two.operations, 0U) << describe(metrics);
  EXPECT_GT(four.bytes, two.bytes) << describe(metrics);
  EXPECT_EQ(paths_used(metrics), 4U) << describe(metrics);
}

TEST_P(QueuePairs, EachSideMarksItsPacketsWithItsOwnServiceLevelAndTrafficClass) {
  const CardLog log = connect_rails({{"service_level", "3"}, {"traffic_class", "162"}}, {{"traffic_class", "0"}}, 2);
  std::map<int, std::size_t> by_level;
  for (const auto& [device, address] : log.routes) {
    ++by_level[address.sl];
    if (address.is_global != 0) {
      EXPECT_EQ(address.grh.traffic_class, address.sl == 3 ? 162 : 0);
    }
  }
  const std::size_t half = log.routes.size() / 2;
  EXPECT_THAT(by_level, ElementsAre(::testing::Pair(0, half), ::testing::Pair(3, half)));
  EXPECT_TRUE(puts_and_reads());
}

TEST_P(QueuePairs, OnRoceTheyDifferInUdpSourcePort) {
  constexpr std::size_t paths = 8;
  const RdmaPort& port = ports[0];
  if (!port.is_roce) GTEST_SKIP() << "this port is not RoCE";
  // The service level tells the two sides' queue pairs apart.
  const Settings both{{"net_devices", port.name()}, {"paths", std::to_string(paths)}};
  CardLog log = connect_rails(Settings{both}.set("service_level", 1), both, 1);
  EXPECT_TRUE(Transfer(*a, *b, {Verb::read}, one_block(2 * MiB)).run());
  std::ranges::copy(take_card_log().routes, std::back_inserter(log.routes));
  std::map<int, std::vector<std::uint16_t>> source_ports;
  for (const auto& [device, address] : log.routes) {
    EXPECT_NE(address.grh.flow_label, 0U) << "zero leaves the choice to the driver";
    EXPECT_EQ(port.attribute("gid_attrs/types/" + std::to_string(address.grh.sgid_index)), "RoCE v2");
    source_ports[address.sl].push_back(ibv_flow_label_to_udp_sport(address.grh.flow_label));
  }
  ASSERT_THAT(source_ports, SizeIs(2));
  for (const auto& [side, chosen] : source_ports) {
    // The two queue pairs of a path share a port, and the one for messages has its own.
    EXPECT_THAT(chosen, SizeIs(2 * paths + 1));
    EXPECT_THAT(std::set(chosen.begin(), chosen.end()), SizeIs(paths + 1));
  }
}

WEFT_ON_VERBS(QueuePairs);

}  // namespace
}  // namespace weft::test
