// Two hosts that RDMA does not join, from the start or from some moment on: tcp stands in, or the error names the fix.
#include "rdma/support/two_hosts.hpp"

namespace weft::test {
namespace {

class TwoHostsNoRail : public TwoHostsInRig {
 protected:
  void begin_on_both_rails(Fault fault, End end) {
    for (int rail = 0; rail < rig_rails; ++rail) begin(fault, end, rail);
  }
  [[nodiscard]] std::uint64_t bytes_over(std::string_view lane) const { return used(peer().metrics(), "", lane).bytes; }

  const Settings with_tcp{{"transports", "verbs,tcp"}, {"path_timeout", "1s"}};
};

TEST_F(TwoHostsNoRail, TheEndpointGoesOnOverTcpSaysSoAndReturns) {
  connect(with_tcp);
  ASSERT_TRUE(puts_and_reads());
  prepare(Verb::put);
  // The data lands, and its acknowledgements are lost.
  begin_on_both_rails(Fault::deaf, End::near);
  Future<void> put = start(Verb::put);
  ASSERT_TRUE(finishes(Verb::put, put));
  EXPECT_TRUE(fell_back(peer(), "tcp stands in for verbs"));
  EXPECT_TRUE(echoes());
  EXPECT_TRUE(puts_and_reads());
  EXPECT_GE(bytes_over("tcp"), 2 * far_memory_size);
  const std::uint64_t messages_over_tcp = used(peer().metrics(), "eager", "tcp frames").operations;
  EXPECT_GT(messages_over_tcp, 0U);

  mend_all_faults();
  ASSERT_TRUE(all_rails_come_up());
  const std::uint64_t before = bytes_over("verbs");
  EXPECT_TRUE(puts_and_reads());
  EXPECT_TRUE(echoes());
  EXPECT_GE(bytes_over("verbs"), before + 2 * far_memory_size);
  EXPECT_EQ(used(peer().metrics(), "eager", "tcp frames").operations, messages_over_tcp);
}

TEST_F(TwoHostsNoRail, APeerThatIsKilledWhileTcpStandsInFailsTheQueuedTransfers) {
  connect(with_tcp);
  begin_on_both_rails(Fault::deaf, End::near);
  ASSERT_TRUE(puts_and_reads());
  ASSERT_TRUE(fell_back(peer(), "tcp stands in for verbs"));
  expect_kill_to_fail_everything();
}

TEST_F(TwoHostsNoRail, WithFallbacksForbiddenTheTransferFails) {
  connect(Settings{with_tcp}.set("fallback", "error"));
  begin_on_both_rails(Fault::deaf, End::near);
  EXPECT_TRUE(fails(start(Verb::read), {Errc::fallback_forbidden, Errc::peer_lost}, "WEFT_FALLBACK"));
  EXPECT_EQ(bytes_over("tcp"), 0U);
}

TEST_F(TwoHostsNoRail, APortThatIsDownIsNamed) {
  const Settings second_port{{"net_devices", rig_rail_name(1)}};
  begin(Fault::link_down, End::near, 1);
  const Result<void> outcome = try_connect(second_port, {});
  EXPECT_TRUE(fails(outcome, Errc::unreachable, rig_rail_name(1)));
  EXPECT_THAT(outcome.message(), HasSubstr("down"));

  // The other port is enough.
  ASSERT_TRUE(succeeds(try_connect({}, {})));
  EXPECT_TRUE(echoes());
}

TEST_F(TwoHostsNoRail, APeerOnAnotherFabricIsNamed) {
  begin_on_both_rails(Fault::deaf, End::far);
  EXPECT_TRUE(fails(try_connect({{"path_timeout", "1s"}}, {}), Errc::unreachable, "fabric"));
  ASSERT_TRUE(succeeds(try_connect(with_tcp, with_tcp)));
  EXPECT_TRUE(echoes());
  EXPECT_TRUE(fell_back(peer(), "fabric"));
}

TEST_F(TwoHostsNoRail, AFirstRailThatNeverAnswersLeavesTheSecond) {
  begin(Fault::deaf, End::far, 0);
  ASSERT_TRUE(succeeds(try_connect({}, {})));
  EXPECT_TRUE(puts_and_reads());
  EXPECT_THAT(bytes_by_rail(peer().metrics()), ::testing::ElementsAre(::testing::Key(rig_rail_name(1))));
}

}  // namespace
}  // namespace weft::test
