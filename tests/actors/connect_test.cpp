// Listening and connecting: the forms of an address, and each way that it can fail.
#include "support/traffic.hpp"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

namespace weft::test {
namespace {

/// A loopback port that is certainly ours and has no Weft behind it. It refuses connections, or stays silent on them.
class PlainPort {
 public:
  /// Port 0 picks one.
  explicit PlainPort(int family, std::uint16_t wanted = 0) : fd_(::socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    if (family == AF_INET) {
      sockaddr_in address{};
      address.sin_family = AF_INET;
      address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
      bind_to(address, address.sin_port, wanted);
    } else {
      sockaddr_in6 address{};
      address.sin6_family = AF_INET6;
      address.sin6_addr = in6addr_loopback;
      bind_to(address, address.sin6_port, wanted);
    }
  }
  PlainPort(const PlainPort&) = delete;
  PlainPort& operator=(const PlainPort&) = delete;
  ~PlainPort() {
    if (fd_ >= 0) ::close(fd_);
  }

  [[nodiscard]] bool bound() const { return port_ != 0; }
  [[nodiscard]] std::string ipv4_address() const { return "127.0.0.1:" + std::to_string(port_); }
  [[nodiscard]] bool stay_silent() const { return ::listen(fd_, 8) == 0; }

 private:
  template <class Address>
  void bind_to(Address& address, in_port_t& port, std::uint16_t wanted) {
    port = htons(wanted);
    socklen_t size = sizeof address;
    auto* const generic = reinterpret_cast<sockaddr*>(&address);
    if (::bind(fd_, generic, size) == 0 && ::getsockname(fd_, generic, &size) == 0) port_ = ntohs(port);
  }

  int fd_;
  std::uint16_t port_ = 0;
};

class Connecting : public Pair {
 protected:
  void expect_connection(const Listener& to, const std::string& address) const {
    const Endpoint peer = must(a->worker.connect(address));
    const Endpoint accepted = must(to.accept());
    EXPECT_TRUE(delivers(peer, b->worker));
    EXPECT_TRUE(delivers(accepted, a->worker));
    EXPECT_EQ(used(peer.metrics(), "eager", lane()).operations, 1U);
  }
  [[nodiscard]] Result<Listener> try_listen(const std::string& address) const {
    return attempt([&] { return b->worker.listen(address); });
  }
};

TEST_P(Connecting, WorksOverIPv4AndNamesThePeerByItsAddress) {
  EXPECT_NE(listener.port(), 0);
  EXPECT_EQ(listener.address(), "127.0.0.1:" + std::to_string(listener.port()));
  EXPECT_EQ(a->peer.name(), listener.address());
  EXPECT_TRUE(b->peer.name().starts_with("127.0.0.1:")) << b->peer.name();
  expect_connection(listener, listener.address());
}

TEST_P(Connecting, WorksOverIPv6) {
  if (!PlainPort{AF_INET6}.bound()) GTEST_SKIP() << "this machine has no IPv6 loopback address";
  const Listener ipv6 = b->worker.listen("[::1]:0");
  EXPECT_EQ(ipv6.address(), "[::1]:" + std::to_string(ipv6.port()));
  expect_connection(ipv6, ipv6.address());
}

TEST_P(Connecting, TriesEachAddressOfLocalhost) {
  // Where localhost is also ::1, that address refuses.
  const PlainPort refusing{AF_INET6, listener.port()};
  if (!refusing.bound() && PlainPort{AF_INET6}.bound()) GTEST_SKIP() << "another program has this port on ::1";
  expect_connection(listener, "localhost:" + std::to_string(listener.port()));
}

TEST_P(Connecting, ReachesAListenerOnLocalhostOrOnABarePort) {
  const Listener named = b->worker.listen("localhost:0");
  expect_connection(named, named.address());
  const Listener bare = b->worker.listen(":0");
  EXPECT_EQ(bare.address(), "127.0.0.1:" + std::to_string(bare.port()));
}

TEST_P(Connecting, ToItselfGivesAWorkerBothEnds) {
  const Endpoint near = must(b->worker.connect(listener.address()));
  const Endpoint far = must(listener.accept());
  EXPECT_FALSE(near == far);
  EXPECT_TRUE(delivers(near, b->worker));
  EXPECT_TRUE(delivers(far, b->worker));
  for (const Memory kind : all_memory) {
    const Region source = b->filled(kind, large_size, 1);
    const Region target = b->memory(kind, large_size);
    near.put(source, b->import(target), Signal::note(1));
    EXPECT_TRUE(must(b->worker.next_note()).source == far);
    EXPECT_TRUE(holds(target.bytes(), 1));
    must(near.flush());
  }
  EXPECT_TRUE(succeeds(near.close()));
}

TEST_P(Connecting, NeedsNoAcceptAndAcceptGivesPeersInOrder) {
  std::array<Endpoint, 3> peers;
  for (std::size_t i = 0; i < peers.size(); ++i) {
    peers[i] = must(a->worker.connect(listener.address()));
    peers[i].send(Tag{i}, {});
    must(peers[i].flush());
  }
  for (std::size_t i = 0; i < peers.size(); ++i) {
    const Endpoint source = must(b->worker.receive(Tag{i})).source;
    EXPECT_TRUE(must(listener.accept()) == source) << i;
  }
}

TEST_P(Connecting, ManyPeersAtOnceAllGetThrough) {
  std::array<Future<Endpoint>, 16> connecting;
  for (Future<Endpoint>& future : connecting) future = a->worker.connect(listener.address());
  for (Future<Endpoint>& future : connecting) EXPECT_TRUE(delivers(must(future), b->worker));
}

TEST_P(Connecting, IsRefusedWhereNothingListens) {
  const PlainPort port{AF_INET};
  ASSERT_TRUE(port.bound());
  EXPECT_TRUE(fails(a->worker.connect(port.ipv4_address()), Errc::connection_refused, port.ipv4_address()));
  EXPECT_TRUE(delivers(a->peer, b->worker));
}

TEST_P(Connecting, ToASilentPortTimesOutOrCanBeCancelled) {
  const PlainPort port{AF_INET};
  ASSERT_TRUE(port.bound() && port.stay_silent());
  auto cancelled = a->worker.connect(port.ipv4_address());
  EXPECT_FALSE(cancelled.wait_for(5ms));
  cancelled.cancel();
  EXPECT_TRUE(fails(cancelled, Errc::cancelled));

  const Side impatient{on_lane({{"connect_timeout", "20ms"}}), mode()};
  EXPECT_TRUE(fails(impatient.worker.connect(port.ipv4_address()), Errc::timed_out, port.ipv4_address()));
}

TEST_P(Connecting, RefusesTextThatIsNotAnAddressAndQuotesIt) {
  // A careless parser would find this test's listener in each of these.
  const std::string port = std::to_string(listener.port());
  const std::array texts{"127.0.0.1:" + std::to_string(listener.port() + 65536), "127.0.0.1:" + port + "x",
                         "127.0.0.1:" + port + ":" + port, "[127.0.0.1:" + port, "[127.0.0.1]" + port};
  for (const std::string& text : texts) {
    EXPECT_TRUE(fails(a->worker.connect(text), Errc::invalid_argument, text));
    EXPECT_TRUE(fails(try_listen(text), Errc::invalid_argument, text));
  }
  for (const char* text : {"", "127.0.0.1", "127.0.0.1:", "127.0.0.1:-1", "[::1]"}) {
    EXPECT_TRUE(fails(try_listen(text), Errc::invalid_argument, text));
  }
}

TEST_P(Connecting, FailsIfTheSidesShareNoLane) {
  const Side stranger{{{"transports", other_lane()}}, mode()};
  const Result<Endpoint> result = wait(stranger.worker.connect(listener.address()));
  EXPECT_TRUE(fails(result, Errc::unreachable, lane()));
  EXPECT_TRUE(fails(result, Errc::unreachable, other_lane()));
  // The next accept gives the next real peer.
  expect_connection(listener, listener.address());
}

TEST_P(Connecting, PicksTheBestLaneThatBothSidesAllow) {
  const Settings all{{"transports", "all"}};
  const auto lane_with = [&](const Settings& for_a, const Settings& for_b) {
    connect(for_a, for_b);
    must(a->peer.send(Tag{1}, {}));
    const std::string route = a->peer.metrics().protocols.at(0).route;
    return route.substr(0, route.find(' '));
  };
  EXPECT_EQ(lane_with(all, all), "shm");
  EXPECT_EQ(lane_with(all, {}), lane());
  EXPECT_EQ(lane_with({}, all), lane());
  EXPECT_EQ(lane_with({{"transports", lane() + ",tcp"}}, all), lane());
}

TEST_P(Connecting, APortInUseCannotBeListenedOnUntilItsListenerGoes) {
  const std::string address = listener.address();
  EXPECT_TRUE(fails(try_listen(address), Errc::address_unavailable, address));
  listener = {};
  listener = b->worker.listen(address);
  expect_connection(listener, address);
}

TEST_P(Connecting, AListenerThatIsClosedClosesOnlyThePeersThatNobodyHolds) {
  const Endpoint unaccepted = must(a->worker.connect(listener.address()));
  catch_up(b->worker);
  listener.close();
  EXPECT_TRUE(succeeds(unaccepted.closed()));
  EXPECT_TRUE(delivers(a->peer, b->worker));
}

TEST_P(Connecting, AListenerThatGoesFailsAWaitingAccept) {
  auto accept = listener.accept();
  listener = {};
  EXPECT_TRUE(fails(accept, Errc::closed));
}

WEFT_ON_EVERY_LINK(Connecting);

}  // namespace
}  // namespace weft::test
