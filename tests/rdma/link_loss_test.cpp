// A link that dies in mid-transfer costs no data, and its rail comes back with it.
// Rail 0 also carries the tcp connection. Of a link that is set down only that end is told, and of a silent one
// neither.
#include "rdma/support/two_hosts.hpp"

namespace weft::test {
namespace {

struct Cut {
  int rail;
  End end;
  Fault fault = Fault::link_down;
};
std::ostream& operator<<(std::ostream& stream, const Cut& cut) {
  return stream << "rail" << cut.rail << (cut.fault == Fault::link_down ? "_down" : "_silent")
                << (cut.end == End::near ? "_here" : "_there");
}

class TwoHostsLinks : public TwoHostsInRig {
 protected:
  void lose_link_amid(Verb verb, const Cut& cut) {
    Future<void> transfer;
    ASSERT_NO_FATAL_FAILURE(start_and_choke(verb, cut.rail, transfer));
    begin(cut.fault, cut.end, cut.rail);
    ASSERT_FALSE(is_complete(verb));
    ASSERT_FALSE(transfer.ready());
    // Soft-RoCE cannot destroy a queue pair while packets of it wait in the interface's queue.
    mend(Fault::choked, sender_of(verb), cut.rail);

    ASSERT_TRUE(finishes(verb, transfer));
    EXPECT_GT(peer().metrics().paths_lost, 0U);
    ASSERT_TRUE(echoes());
    expect_return(verb, cut);
  }

  void lose_link_amid_messages(const Cut& cut) {
    constexpr std::size_t messages = 160;
    const auto size_of = [](std::size_t i) { return i % 40 == 39 ? 300 * KiB : 8 + i * 997 % (4 * KiB); };
    Sends sends;
    for (std::size_t i = 0; i < messages; ++i) sends.add(peer(), Tag{1}, size_of(i), i);
    for (std::size_t i = 0; i < messages; ++i) {
      // The large messages still to come need this worker, which stands still meanwhile.
      if (i == messages / 8) begin(cut.fault, cut.end, cut.rail);
      ASSERT_TRUE(receives(near->worker, Tag{1}, size_of(i), i)) << "message " << i;
    }
    EXPECT_TRUE(sends.finish());
    ASSERT_TRUE(echoes());
    EXPECT_TRUE(nothing_waits(near->worker));
    expect_return(Verb::read, cut);
  }

  void expect_return(Verb verb, const Cut& cut) {
    mend(cut.fault, cut.end, cut.rail);
    const auto carried = [&] { return bytes_by_rail(peer().metrics())[rig_rail_name(cut.rail)]; };
    const std::uint64_t before = carried();
    // The news of the loss may cost the rail once more, and a path that was slow rests for a while.
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (carried() == before && std::chrono::steady_clock::now() < deadline) {
      ASSERT_TRUE(all_rails_come_up());
      prepare(verb);
      Future<void> transfer = start(verb);
      ASSERT_TRUE(finishes(verb, transfer));
    }
    EXPECT_GT(carried(), before);
    EXPECT_EQ(used(peer().metrics(), "", "tcp").bytes, 0U);
  }
};

TEST_F(TwoHostsLinks, TheEndpointOutlivesItsTcpConnectionAndStillNoticesAKilledPeer) {
  const Cut cut{0, End::far};
  // Both rails, and tcp on the first link alone.
  connect({{"transports", "verbs,tcp"}, {"net_devices", "eth0," + rig_rail_name(1)}, {"path_timeout", "2s"}});
  begin(cut.fault, cut.end, cut.rail);
  ASSERT_TRUE(eventually([&] { return peer().explain().find("the tcp connection is lost") != std::string::npos; }));
  ASSERT_TRUE(puts_and_reads());
  ASSERT_TRUE(echoes());
  expect_return(Verb::put, cut);

  Bytes buffer(8);
  Future<Message> receive = peer().receive(Tag{1}, buffer);
  order("kill");
  EXPECT_TRUE(fails(receive, Errc::peer_lost));
}

class TwoHostsLinkLoss : public TwoHostsLinks, public ::testing::WithParamInterface<Cut> {
 protected:
  void SetUp() override {
    TwoHostsLinks::SetUp();
    if (!IsSkipped()) connect(GetParam().fault == Fault::silent ? Settings{{"path_timeout", "2s"}} : Settings{});
  }
};

TEST_P(TwoHostsLinkLoss, InMidRead) { lose_link_amid(Verb::read, GetParam()); }

TEST_P(TwoHostsLinkLoss, InMidPut) { lose_link_amid(Verb::put, GetParam()); }

// Frames take whichever rail came up first. After the loss of one they are on the other, so that goes next.
TEST_P(TwoHostsLinkLoss, AmidMessagesEachArrivesOnceAndInOrder) {
  Cut cut = GetParam();
  ASSERT_NO_FATAL_FAILURE(lose_link_amid_messages(cut));
  cut.rail = 1 - cut.rail;
  lose_link_amid_messages(cut);
}

INSTANTIATE_TEST_SUITE_P(, TwoHostsLinkLoss,
                         ::testing::Values(Cut{0, End::near}, Cut{0, End::far}, Cut{1, End::near}, Cut{1, End::far},
                                           Cut{0, End::far, Fault::silent}, Cut{1, End::near, Fault::silent}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace weft::test
