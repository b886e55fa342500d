// What a context finds on the machine, and which lane a connection then takes.
#include "rdma/support/verbs_pair.hpp"

#include <algorithm>

namespace weft::test {
namespace {

TransportInfo verbs_row(const Settings& settings = {}) {
  for (const TransportInfo& row : Context{settings}.transports()) {
    if (row.name == "verbs") return row;
  }
  throw std::runtime_error("no transport is named verbs");
}

using Discovery = VerbsPair;

TEST_P(Discovery, EachActivePortHasALineWithItsLinkLayerSpeedAndMtu) {
  const TransportInfo row = verbs_row();
  EXPECT_TRUE(row.usable);
  for (const RdmaPort& port : ports) {
    const std::string rate = port.attribute("rate").value();
    EXPECT_THAT(row.details,
                ::testing::Contains(AllOf(HasSubstr(port.name()), HasSubstr(rate.substr(0, rate.find(' ')) + " Gb/s"),
                                          HasSubstr(port.is_roce ? "RoCE v2" : "InfiniBand"),
                                          HasSubstr("MTU " + std::to_string(port.mtu_bytes)))));
  }
}

TEST_P(Discovery, ALaneThatIsLeftOutSaysSo) {
  const TransportInfo row = verbs_row({{"transports", "tcp"}});
  EXPECT_FALSE(row.usable);
  EXPECT_THAT(row.details, ::testing::Contains(HasSubstr("WEFT_TRANSPORTS")));
}

TEST_P(Discovery, VerbsIsChosenOverTcpIfBothSidesAllowIt) {
  const Settings both{{"transports", "verbs,tcp"}};
  connect_rails(both);
  EXPECT_TRUE(puts_and_reads());
  EXPECT_EQ(a->peer.metrics().fallbacks, 0U) << a->peer.explain();

  connect(both, {{"transports", "tcp"}});
  EXPECT_TRUE(delivers(a->peer, b->worker));
  EXPECT_EQ(a->peer.metrics().rdma.work_requests, 0U);
}

/// Names an entry of the GID table that no machine fills.
Settings without_gid(const char* transports) { return {{"transports", transports}, {"gid_index", "255"}}; }

TEST_P(Discovery, APortWithNoUsableGidNamesTheSetting) {
  const TransportInfo row = verbs_row(without_gid("all"));
  EXPECT_FALSE(row.usable);
  EXPECT_THAT(row.details, ::testing::Contains(AllOf(HasSubstr(ports[0].name()), HasSubstr("WEFT_GID_INDEX"))));
  EXPECT_TRUE(fails(try_connect(without_gid("verbs"), {}), Errc::unreachable, "WEFT_GID_INDEX"));
  EXPECT_TRUE(fails(try_connect({}, without_gid("verbs")), Errc::unreachable, "WEFT_GID_INDEX"));
}

TEST_P(Discovery, WithNoUsablePortTcpStandsInAndSaysWhy) {
  connect(without_gid("verbs,tcp"), {{"transports", "verbs,tcp"}});
  EXPECT_TRUE(delivers(a->peer, b->worker));
  EXPECT_TRUE(fell_back(a->peer, "tcp stands in for verbs"));
  EXPECT_TRUE(fell_back(a->peer, "WEFT_GID_INDEX"));
}

TEST_P(Discovery, TcpDoesNotStandInIfFallbacksAreForbidden) {
  EXPECT_TRUE(fails(try_connect(without_gid("verbs,tcp").set("fallback", "error"), {{"transports", "verbs,tcp"}}),
                    Errc::fallback_forbidden, "WEFT_GID_INDEX"));
}

TEST_P(Discovery, ForbiddingFallbacksCostsAHealthyLaneNothing) {
  connect_rails({{"transports", "verbs,tcp"}, {"fallback", "error"}});
  EXPECT_TRUE(puts_and_reads());
  EXPECT_TRUE(delivers(a->peer, b->worker));
}

WEFT_ON_VERBS(Discovery);

}  // namespace
}  // namespace weft::test
