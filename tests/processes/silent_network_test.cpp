// A network that drops every packet is noticed within WEFT_KEEPALIVE, and a peer that only stands still is not cut.
#include "processes/far_host.hpp"
#include "processes/holdings.hpp"

#include <iostream>

namespace weft::test {
namespace {

/// For a busy machine. The next way to notice would take minutes.
constexpr auto keepalive_slack = 2s;

TEST(SilentNetwork, IsNoticedIdleOrBusyWhileAStoppedPeerIsWaitedFor) {
  on_private_network([](const Network& network) {
    const std::chrono::seconds keepalive{count_from("TEST_KEEPALIVE", 1)};
    const Settings settings{{"keepalive", std::to_string(keepalive.count()) + "s"}, {"path_timeout", "1h"}};
    FarHost far{network, 2};
    Side side{settings, Mode::threaded};
    const RemoteRegion remote = far.connect(side, settings).value();
    const Region local = side.memory(Memory::heap, large_size);
    const auto another = [&] { return must(side.worker.connect(side.peer.name())); };
    const Endpoint idle = side.peer;
    const Endpoint awaited = another();
    const Endpoint clogged = another();
    const Endpoint late = another();
    const Listener near_listener = side.worker.listen();
    const Endpoint near = must(side.worker.connect(near_listener.address()));

    far.process().stop();
    std::vector<std::pair<const char*, Future<void>>> waits;
    waits.emplace_back("idle", idle.closed());
    waits.emplace_back("waiting for data", awaited.read(local, remote.slice(0, large_size)));
    const Region source = side.memory(Memory::heap, FarHost::memory_size);
    waits.emplace_back("with full sockets", clogged.put(source, remote, {}, Completion::visible_at_target));
    EXPECT_FALSE(waits.front().second.wait_for(3 * keepalive / 2 + a_while));
    for (auto& [state, future] : waits) ASSERT_FALSE(future.ready()) << state << ": " << future.result().message();

    // Frames go to a hardware address that nobody has, so neither kernel sees an error.
    network.ip("neighbour replace 10.77.0.2 lladdr 02:00:00:00:00:01 nud permanent dev rail0");
    network.ip("neighbour replace 10.77.1.2 lladdr 02:00:00:00:00:01 nud permanent dev rail1");
    const auto since = std::chrono::steady_clock::now();
    waits.emplace_back("sending into the silence", late.put(source, remote, {}, Completion::visible_at_target));
    for (auto& [state, future] : waits) EXPECT_TRUE(fails(future, Errc::peer_lost, idle.name())) << state;
    const auto taken = std::chrono::steady_clock::now() - since;
    std::cout << "all were noticed within " << taken / 1ms << " ms\n";
    EXPECT_LT(taken, keepalive + keepalive_slack);
    EXPECT_TRUE(delivers(near, side.worker));
  });
}

}  // namespace
}  // namespace weft::test
