// Two hosts with several links between them: which links become rails, and what happens when one goes down.
#include "processes/far_host.hpp"
#include "support/forwarded.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>

namespace weft::test {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::SizeIs;

constexpr std::size_t far_size = FarHost::memory_size;

/// Reads all of the far host's memory, and returns the links that carried a share of it by the kernel's count.
std::vector<std::string> rails_of_a_read(const Network& network, const FarHost& far, int links, const Settings& here,
                                         const Settings& there) {
  Side side{here, Mode::threaded};
  const RemoteRegion remote = far.connect(side, there).value();
  const Region local = side.memory(Memory::heap, far_size);
  EXPECT_TRUE(succeeds(side.peer.read(local, remote)));
  EXPECT_TRUE(holds(local.bytes(), FarHost::seed));

  std::vector<std::string> rails;
  const Metrics metrics = side.peer.metrics();
  for (int link = 0; link < links; ++link) {
    const std::string rail = "rail" + std::to_string(link);
    const bool carried = network.bytes_received(rail) > 64 * KiB;
    const auto carried_on_it = [&](const PathMetrics& path) { return path.rail == rail && path.chunks > 0; };
    EXPECT_EQ(std::ranges::any_of(metrics.paths, carried_on_it), carried) << rail << '\n' << describe(metrics);
    if (carried) rails.push_back(rail);
  }
  return rails;
}

std::vector<std::string> rails_of_a_read(const Network& network, int links, const Settings& both) {
  return rails_of_a_read(network, FarHost{network, links}, links, both, both);
}

TEST(Rails, TwoOnSeparateSubnetsBothCarryAStripedRead) {
  on_private_network(
      [](const Network& network) { EXPECT_THAT(rails_of_a_read(network, 2, {}), ElementsAre("rail0", "rail1")); });
}

TEST(Rails, AutoMeansUpToTwoHoweverManyPathsEachHas) {
  on_private_network([](const Network& network) {
    EXPECT_THAT(rails_of_a_read(network, 3, {{"paths", "3"}}), ::testing::AllOf(SizeIs(2), Contains("rail0")));
  });
}

TEST(Rails, AnExplicitLimitOfOneKeepsToTheLinkThatWasDialled) {
  on_private_network([](const Network& network) {
    EXPECT_THAT(rails_of_a_read(network, 2, {{"max_rails", "1"}}), ElementsAre("rail0"));
  });
}

TEST(Rails, AnExplicitLimitOfThreeUsesThree) {
  on_private_network(
      [](const Network& network) { EXPECT_THAT(rails_of_a_read(network, 3, {{"max_rails", "3"}}), SizeIs(3)); });
}

TEST(Rails, TheConnectorsListOfDevicesRestrictsThem) {
  on_private_network([](const Network& network) {
    EXPECT_THAT(rails_of_a_read(network, FarHost{network, 3}, 3, {{"net_devices", "rail0,rail2"}}, {}),
                ElementsAre("rail0", "rail2"));
  });
}

TEST(Rails, TheListenersListOfDevicesRestrictsThem) {
  on_private_network([](const Network& network) {
    EXPECT_THAT(rails_of_a_read(network, FarHost{network, 2}, 2, {}, {{"net_devices", "rail0"}}), ElementsAre("rail0"));
  });
}

TEST(Rails, AnAdvertisedAddressThatTheConnectorOwnsTooIsNeverDialled) {
  on_private_network([](const Network& network) {
    const FarHost far{network, 1};
    // As a container bridge has: one address on both hosts, and no link between them.
    for (const char* command : {"link add bridged type veth peer name stub", "address add 172.17.0.1/16 dev bridged",
                                "link set stub up", "link set bridged up"}) {
      network.ip(command);
      far.ip(command);
    }
    network.await_carrier("bridged");
    far.await_carrier("bridged");
    EXPECT_THAT(rails_of_a_read(network, far, 1, {}, {}), ElementsAre("rail0"));
    EXPECT_EQ(network.connections_dialled(), 3U) << "the message socket and two paths";
  });
}

TEST(Rails, AnAdvertisedAddressThatDoesNotAnswerHoldsNothingUp) {
  on_private_network([](const Network& network) {
    const FarHost far{network, 2};
    // Frames for the far end of the second link go to a hardware address that nobody has.
    network.ip("neighbour replace 10.77.1.2 lladdr 02:00:00:00:00:01 nud permanent dev rail1");
    // Waiting out either of these would run into the test's deadline.
    const Settings patient{{"connect_timeout", "1h"}, {"path_timeout", "1h"}};
    EXPECT_THAT(rails_of_a_read(network, far, 2, patient, patient), ElementsAre("rail0"));
  });
}

/// Gives the far end of link 1 an address on no subnet of this host's.
void move_off_the_subnet(const FarHost& far) {
  far.ip("address del 10.77.1.2/24 dev rail1");
  far.ip("address add 10.88.0.2/24 dev rail1");
  far.ip("route add 10.77.1.0/24 dev rail1");
}

TEST(Rails, OneThatOnlyARouteLeadsToCarriesAStripedRead) {
  on_private_network([](const Network& network) {
    const FarHost far{network, 2};
    move_off_the_subnet(far);
    network.ip("route add 10.88.0.0/24 via 10.88.0.2 dev rail1 onlink");
    EXPECT_THAT(rails_of_a_read(network, far, 2, {}, {}), ElementsAre("rail0", "rail1"));
  });
}

TEST(Rails, TheLogSaysWhyOneIsNotUsed) {
  on_private_network([](const Network& network) {
    const FarHost far{network, 2};
    move_off_the_subnet(far);
    const auto expect_logged = [&](const std::string& words) {
      std::atomic<bool> was_logged = false;
      Side side{{{"connect_timeout", "4s"}}, Mode::threaded};
      side.context.on_log([&](LogLevel /*level*/, std::string_view line) {
        if (line.find("10.88.0.2") != std::string::npos && line.find(words) != std::string::npos) was_logged = true;
      });
      ASSERT_TRUE(far.connect(side, {}));
      EXPECT_TRUE(comes_true([&] { return was_logged.load(); })) << words;
    };
    expect_logged("this host has no route to it");
    network.ip("route add default via 10.77.0.2");
    expect_logged("its route leads over rail0, which is a rail already");
    network.ip("route add 10.88.0.0/24 dev rail1");
    far.ip("route replace blackhole 10.77.1.0/24");
    expect_logged("stays unused until it answers");
  });
}

/// Sets the far end of each link down in turn, in the middle of a transfer. Here that looks like silence.
void lose_each_rail(const Network& network, bool putting) {
  const FarHost far{network, 2};
  const Settings settings{{"path_timeout", "300ms"}};
  Side side{settings, Mode::inline_progress};
  const RemoteRegion remote = far.connect(side, settings).value();
  const Region local = side.memory(Memory::heap, far_size);
  const auto all_paths_are_up = [&] {
    side.worker.progress();
    return paths_up(side.peer.metrics()) == 4;
  };
  const auto chunks_on = [&](const std::string& rail) {
    std::uint64_t chunks = 0;
    for (const PathMetrics& path : side.peer.metrics().paths) chunks += path.rail == rail ? path.chunks : 0;
    return chunks;
  };

  std::uint64_t seed = FarHost::seed;
  // The first link has the message socket too.
  for (const std::string rail : {"rail0", "rail1"}) {
    SCOPED_TRACE(rail);
    ASSERT_TRUE(comes_true(all_paths_are_up));
    const std::uint64_t lost_before = side.peer.metrics().paths_lost;
    const std::uint64_t chunks_before = chunks_on(rail);
    putting ? fill(local.bytes(), ++seed) : clear(local.bytes());
    Future<void> done =
        putting ? side.peer.put(local, remote, {}, Completion::visible_at_target) : side.peer.read(local, remote);
    // The worker is inline, so the transfer gets no further than the sockets' buffers while the link goes down.
    ASSERT_TRUE(comes_true([&] {
      side.worker.progress();
      return chunks_on(rail) > chunks_before;
    }));
    far.ip("link set " + rail + " down");
    ASSERT_FALSE(done.ready());
    ASSERT_TRUE(succeeds(done));
    EXPECT_GT(side.peer.metrics().paths_lost, lost_before);

    if (putting) {
      clear(local.bytes());
      ASSERT_TRUE(succeeds(side.peer.read(local, remote)));
    }
    EXPECT_TRUE(holds(local.bytes(), seed));
    far.ip("link set " + rail + " up");
  }
}

TEST(Rails, OneThatGoesDownInMidReadCostsNoDataAndComesBack) {
  on_private_network([](const Network& network) { lose_each_rail(network, false); });
}

TEST(Rails, OneThatGoesDownInMidPutCostsNoDataAndComesBack) {
  on_private_network([](const Network& network) { lose_each_rail(network, true); });
}

/// Sets what passes link 1, whose two ends go on promising each other jumbo frames, as hosts do across a switch.
void set_jumbo_frames(const Network& network, const FarHost& far, bool do_pass) {
  network.ip(std::string{"link set rail1 gso_max_segs 1 mtu "} + (do_pass ? "9000" : "1500"));
  network.ip("route replace 10.77.1.0/24 dev rail1 advmss 8960");
  far.ip("link set rail1 gso_max_segs 1 mtu 9000");
}

std::size_t paths_up_on_link_1(const Side& side) {
  return std::ranges::count_if(side.peer.metrics().paths,
                               [](const PathMetrics& path) { return path.up && path.rail == "rail1"; });
}

TEST(Rails, OneThatDropsLargePacketsGetsNoDataUntilItPassesThem) {
  on_private_network([](const Network& network) {
    const FarHost far{network, 2};
    set_jumbo_frames(network, far, false);
    const Settings settings{{"path_timeout", "300ms"}};
    Side side{settings, Mode::threaded};
    const RemoteRegion remote = far.connect(side, settings).value();
    const Region local = side.memory(Memory::heap, far_size);
    ASSERT_TRUE(succeeds(side.peer.read(local, remote)));
    ASSERT_TRUE(
        comes_true([&] { return side.peer.explain().find("rail1 passes small packets") != std::string::npos; }));
    ASSERT_TRUE(succeeds(side.peer.read(local, remote)));
    EXPECT_EQ(paths_up_on_link_1(side), 0U);
    EXPECT_EQ(side.peer.metrics().paths_lost, 0U) << "a transfer has stalled on the rail";

    set_jumbo_frames(network, far, true);
    ASSERT_TRUE(comes_true([&] { return paths_up_on_link_1(side) == 2; }));

    // Now it goes bad while it is in use, which costs one stall.
    set_jumbo_frames(network, far, false);
    ASSERT_TRUE(succeeds(side.peer.read(local, remote)));
    for (int round = 0; round < 3; ++round) {
      clear(local.bytes());
      ASSERT_TRUE(succeeds(side.peer.read(local, remote)));
      EXPECT_TRUE(holds(local.bytes(), FarHost::seed));
      EXPECT_EQ(paths_up_on_link_1(side), 0U);
    }
    EXPECT_LE(side.peer.metrics().paths_lost, 2U);
  });
}

}  // namespace
}  // namespace weft::test
