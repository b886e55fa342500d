// Clients that are not Weft, or are slow, or are too many.
#include "handshake/raw.hpp"

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <random>
#include <thread>

namespace weft::test {
namespace {

TEST(Strays, AreDroppedWithoutAWordAndCountedAndNeverAccepted) {
  std::vector<std::string> openings{"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n",
                                    std::string{"\x16\x03\x01\x02\x00\x01", 6},
                                    "SSH-2.0-OpenSSH_9.2\r\n",
                                    "\n",
                                    "WEFX",
                                    std::string{"WEFT\x01\x00\x00\x00", 8},
                                    std::string{"WEFT\x63\x00\x01\x00x", 9}};
  std::mt19937 random{1};
  for (std::size_t size = 1; size <= 64 * KiB; size *= 4) {
    std::ranges::generate(openings.emplace_back(size, '\0'), [&] { return static_cast<char>(random()); });
  }
  const Server server{{{"connect_timeout", "1h"}}};
  for (const std::string& opening : openings) {
    const RawSocket stray{server.listener};
    stray.write(opening);
    EXPECT_EQ(stray.rest(), "");
  }
  // As a load balancer's check does.
  static_cast<void>(RawSocket{server.listener});
  EXPECT_TRUE(server.has_dropped(openings.size() + 1));
  EXPECT_TRUE(server.has_refused(0));
  EXPECT_TRUE(server.serves());
}

/// Sends the start of a long message a byte at a time, for as long as the other end takes it.
bool is_cut_off_while_dripping(const RawSocket& socket, std::uint16_t type) {
  const WireMessage message{type, Bytes(60'000)};
  for (std::size_t sent = 0; sent < 6000; ++sent) {
    if (!socket.write(message.bytes().subspan(sent, 1))) return true;
    std::this_thread::sleep_for(5ms);
  }
  return false;
}

TEST(TimeLimit, EndsAClientThatIsSilentOrDripsOrStopsHalfWay) {
  const Server server{{{"connect_timeout", "500ms"}}};
  const RawSocket silent{server.listener};
  RawSocket half_way{server.listener};
  half_way.open().send(detail::Hello{});
  EXPECT_TRUE(is_cut_off_while_dripping(RawSocket{server.listener}, detail::Opening::type));
  EXPECT_EQ(silent.rest(), "");
  EXPECT_THAT(half_way.rest(), ::testing::HasSubstr("WEFT_CONNECT_TIMEOUT"));
  EXPECT_TRUE(server.has_dropped(3));
  EXPECT_FALSE(server.listener.accept().wait_for(1ms));
}

TEST(TimeLimit, EndsAConnectToAListenerThatDrips) {
  const RawListener listener;
  const Side client{{{"connect_timeout", "200ms"}}, Mode::threaded};
  Future<Endpoint> connecting = client.worker.connect(listener.address());
  EXPECT_TRUE(is_cut_off_while_dripping(listener.accept(), detail::Terms::type));
  EXPECT_TRUE(fails(connecting, Errc::timed_out, "WEFT_CONNECT_TIMEOUT"));
}

TEST(Strays, AConnectToAnotherKindOfServerSaysSo) {
  const RawListener listener;
  const Side client{{}, Mode::threaded};
  Future<Endpoint> connecting = client.worker.connect(listener.address());
  const RawSocket socket = listener.accept();
  socket.write("HTTP/1.1 400 Bad Request\r\n\r\n");
  EXPECT_TRUE(fails(connecting, Errc::protocol_error, "does not speak Weft's protocol"));
}

/// On open files, for as long as it lives.
struct LowLimit {
  LowLimit() {
    ::getrlimit(RLIMIT_NOFILE, &original);
    const rlimit low{512, original.rlim_max};
    ::setrlimit(RLIMIT_NOFILE, &low);
  }
  ~LowLimit() { ::setrlimit(RLIMIT_NOFILE, &original); }
  rlimit original{};
};

TEST(Strays, ACrowdOfSilentOnesTakesNeitherAllDescriptorsNorARealClientsTurn) {
  const Server server{{{"connect_timeout", "1h"}}};
  const LowLimit low_limit;
  // With both ends of each in this process, the table would overflow if all were accepted.
  constexpr std::size_t crowd = 300;
  std::deque<RawSocket> strays;
  for (std::size_t i = 0; i < crowd; ++i) strays.emplace_back(server.listener).write(i % 2 == 0 ? "" : "WE");
  EXPECT_TRUE(server.serves());
  EXPECT_GE(server.side.worker.metrics().strays_dropped, crowd - 512 / 4);
  strays.clear();
  EXPECT_TRUE(server.has_dropped(crowd));
}

TEST(Strays, ThatHaveTakenTheLastDescriptorsMakeRoomForARealClient) {
  if (sanitized) GTEST_SKIP() << "the sanitizers need descriptors of their own";
  const Server server{{{"connect_timeout", "1h"}, {"secret", "ours"}}};
  const LowLimit low_limit;
  std::deque<RawSocket> strays;
  for (int i = 0; i < 20; ++i) strays.emplace_back(server.listener);
  // Once this one is answered, all before it have been accepted.
  const RawSocket marker{server.listener};
  const detail::Opening opening{
      .demanded = detail::Proof::secret, .secret_count = 1, .secrets = {detail::NamedKey::stretch("ours").name}};
  marker.send(opening);
  static_cast<void>(marker.receive());
  std::vector<detail::Fd> rest;
  while (Result<detail::Fd> more = attempt(detail::make_event_fd)) rest.push_back(std::move(*more));
  rest.pop_back();
  const RawSocket client{server.listener};
  client.send(opening);
  EXPECT_TRUE(client.receive().holds<detail::Terms>());
  EXPECT_GT(server.side.worker.metrics().strays_dropped, 0U);
}

TEST(ConnectionLimit, RefusesTheNextClientAtOnceUntilOneHasLeft) {
  for (const std::string& lane : all_lanes()) {
    const Server server{{{"max_connections", "3"}, {"transports", lane}, {"connect_timeout", "1h"}}};
    // One that stalls holds no place.
    RawSocket stalled{server.listener};
    stalled.open().send(detail::Hello{});
    const Side client{{{"connect_timeout", "1h"}}, Mode::threaded};
    std::array<Future<Endpoint>, 8> connecting;
    for (Future<Endpoint>& future : connecting) future = client.worker.connect(server.listener.address());
    std::vector<Endpoint> peers;
    for (Future<Endpoint>& future : connecting) {
      const Result<Endpoint> peer = wait(future);
      if (peer) peers.push_back(*peer);
      EXPECT_TRUE(peer ||
                  fails(peer, Errc::connection_refused, "has 3 connections, which is its WEFT_MAX_CONNECTIONS"));
    }
    ASSERT_EQ(peers.size(), 3U);
    EXPECT_TRUE(server.has_refused(5));
    const std::array accepted{must(server.listener.accept()), must(server.listener.accept()),
                              must(server.listener.accept())};
    for (const Endpoint& peer : peers) EXPECT_TRUE(delivers(peer, server.side.worker));
    must(accepted[0].close());
    EXPECT_TRUE(server.serves());
  }
}

TEST(ConnectionLimit, CountsThoseThatTheWorkerDialsToo) {
  const Server server;
  const Side client{{{"max_connections", "1"}}, Mode::threaded};
  const RawListener silent;
  Future<Endpoint> waiting = client.worker.connect(silent.address());
  EXPECT_TRUE(fails(client.worker.connect(server.listener.address()), Errc::limit_exceeded, "WEFT_MAX_CONNECTIONS"));
  waiting.cancel();
  EXPECT_TRUE(fails(waiting, Errc::cancelled));
  const Endpoint peer = must(client.worker.connect(server.listener.address()));
  EXPECT_TRUE(fails(client.worker.connect(server.listener.address()), Errc::limit_exceeded, "WEFT_MAX_CONNECTIONS"));
  must(peer.close());
  EXPECT_TRUE(succeeds(client.worker.connect(server.listener.address())));
}

}  // namespace
}  // namespace weft::test
