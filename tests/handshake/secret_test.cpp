// The shared secret: who connects, who is told what, and what a recording of a handshake is good for.
#include "handshake/raw.hpp"
#include "support/proxy.hpp"
#include "support/scratch_folder.hpp"
#include "transports/local/link_negotiation.hpp"
#include "transports/local/unix_socket.hpp"

#include <gmock/gmock.h>

namespace weft::test {
namespace {

using detail::Challenge;
using detail::Proof;
using ::testing::HasSubstr;

Settings with_secret(const std::string& secret, const std::string& transports = "tcp") {
  return {{"secret", secret}, {"transports", transports}, {"paths", "1"}};
}

class Secret : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!detail::has_libcrypto()) GTEST_SKIP() << "this build has no libcrypto";
  }
};

TEST_F(Secret, LetsThoseWhoHoldItConnectOnEveryLane) {
  for (const std::string& lane : all_lanes()) {
    const Server server{with_secret("warp and weft", lane)};
    EXPECT_TRUE(server.serves(with_secret("warp and weft", lane))) << lane;
    EXPECT_TRUE(server.has_refused(0));
    EXPECT_TRUE(server.has_dropped(0));
  }
}

TEST_F(Secret, BothSidesSayWhichLacksItOrThatTheyDiffer) {
  struct Case {
    const char* listening;
    const char* connecting;
    const char* words;
  };
  for (const Case& each : {Case{"ours", "", "the listening side has a secret, and the connecting side has none"},
                           Case{"", "ours", "the connecting side has a secret, and the listening side has none"},
                           Case{"ours", "Ours", "the connecting side's secret is not the listening side's"}}) {
    SCOPED_TRACE(each.words);
    const Server server{with_secret(each.listening, "all")};
    const Side client{with_secret(each.connecting, "all"), Mode::threaded};
    EXPECT_TRUE(fails(client.worker.connect(server.listener.address()), Errc::connection_refused, each.words));
    EXPECT_TRUE(server.has_refused(1));
    EXPECT_TRUE(server.has_logged(each.words));
    EXPECT_TRUE(server.serves(with_secret(each.listening)));
  }
}

TEST_F(Secret, CanBeChangedOneHostAtATime) {
  ScratchFolder folder;
  const std::array stages{with_secret("old"), with_secret("old").set("second_secret_file", folder.write("a", "new\n")),
                          with_secret("new").set("second_secret_file", folder.write("b", "old\n")), with_secret("new")};
  for (std::size_t stage = 1; stage < stages.size(); ++stage) {
    EXPECT_TRUE(Server{stages[stage]}.serves(stages[stage - 1])) << stage;
    EXPECT_TRUE(Server{stages[stage - 1]}.serves(stages[stage])) << stage;
  }
  EXPECT_FALSE(Server{stages.back()}.serves(stages.front()));
}

TEST_F(Secret, LostPathsAreDialledAndProvedAgain) {
  const Server server{with_secret("ours")};
  Proxy proxy{server.listener.port()};
  const Side client{with_secret("ours"), Mode::threaded};
  const Endpoint peer = must(client.worker.connect(proxy.address()));
  EXPECT_THAT(peer.explain(), HasSubstr("secret proved"));
  ASSERT_EQ(proxy.connections(), 2U);
  proxy.inject(1, Fault::reset);
  EXPECT_TRUE(comes_true([&] {
    const Metrics metrics = peer.metrics();
    return metrics.paths_lost == 1 && std::ranges::any_of(metrics.paths, [](const PathMetrics& path) {
             return path.up && path.name == "socket 1";
           });
  }));
  EXPECT_TRUE(delivers(peer, server.side.worker));
  EXPECT_TRUE(server.has_refused(0));
}

/// Carries a handshake over tcp between a real client and a real listener, message by message, and records it.
class Recorded : public Secret {
 protected:
  /// In the order in which they travel.
  enum Step : std::uint8_t {
    opening,
    challenge,
    clients_proof,
    listeners_proof,
    hello,
    welcome,
    join,
    join_challenge,
    join_proof,
    join_answer,
    joined,
    done,
    ready,
    none
  };

  void start() {
    server = std::make_unique<Server>(with_secret("ours"));
    client = std::make_unique<Side>(with_secret("ours"), Mode::threaded);
    ends.clear();
    tape.clear();
    connecting = client->worker.connect(middle.address());
  }

  /// Goes on to the end of step `last`, with one bit of the message of step `damaged` changed.
  void carry(Step last, Step damaged = none) {
    for (auto step = static_cast<Step>(tape.size()); step <= last; step = static_cast<Step>(step + 1)) {
      if (step == opening || step == join) ends.emplace_back(middle.accept(), RawSocket{server->listener});
      const auto& [clients, listeners] = ends.at(step >= join && step <= joined ? 1 : 0);
      const bool is_clients = step % 2 == 0 ? step < joined : step == done;
      tape.push_back((is_clients ? clients : listeners).receive());
      Bytes bytes(tape.back().bytes().begin(), tape.back().bytes().end());
      if (step == damaged) bytes.at(8 + 24) ^= std::byte{1};
      (is_clients ? listeners : clients).write(bytes);
    }
  }
  /// Passes the next message on the first socket on.
  void carry_answer() { ends.front().first.send(ends.front().second.receive()); }

  void carry_request() { ends.front().second.send(ends.front().first.receive()); }
  /// After `welcome`: passes the request for shm on, and holds the listener's offer back.
  WireMessage await_shm_offer() {
    carry_request();
    return ends.front().second.receive();
  }
  void carry_from_shm_offer(const WireMessage& offer) {
    ends.front().first.send(offer);
    carry_request();  // The answer,
    carry_answer();   // the confirmation,
    carry_request();  // the completion,
    carry_request();  // Done,
    carry_answer();   // and Ready.
  }
  static detail::local::LinkOffer offer_in(const WireMessage& step) {
    return detail::HandshakeSection{step.body().subspan(sizeof(detail::TransportStep))}.as<detail::local::LinkOffer>();
  }

  RawListener middle;
  std::unique_ptr<Server> server;
  std::unique_ptr<Side> client;
  std::vector<std::pair<RawSocket, RawSocket>> ends;
  std::vector<WireMessage> tape;
  Future<Endpoint> connecting;
};

TEST_F(Recorded, NothingButVersionsAndNoncesComesBeforeTheProofs) {
  start();
  carry(ready);
  EXPECT_TRUE(succeeds(connecting));
  const auto first = tape[opening].take<detail::Hello>();
  EXPECT_EQ(first.side.context, detail::ContextId{});
  EXPECT_EQ(first.side.host.text(), "");
  EXPECT_EQ(tape[challenge].body().size(), sizeof(detail::Nonce));
  EXPECT_NE(tape[hello].take<detail::Hello>().side.context, detail::ContextId{});
}

TEST_F(Recorded, AChangeToAnyMessageEndsTheHandshake) {
  for (const Step damaged : {opening, challenge, clients_proof, listeners_proof, hello, welcome, done, ready}) {
    SCOPED_TRACE(static_cast<int>(damaged));
    start();
    carry(std::max(damaged, clients_proof), damaged);
    if (damaged <= clients_proof || damaged == hello || damaged == done) carry_answer();
    EXPECT_TRUE(damaged <= listeners_proof ? fails(connecting, Errc::connection_refused, "secret")
                                           : fails(connecting, Errc::protocol_error, "changed on its way"));
    if (damaged != ready) {
      EXPECT_TRUE(server->serves(with_secret("ours")));
    }
  }
}

TEST_F(Recorded, IsNoGoodToPlayToTheListenerOrToTheClient) {
  start();
  carry(ready);
  const Endpoint peer = must(connecting);

  const RawSocket again{server->listener};
  again.send(tape[opening]);
  EXPECT_NE(again.receive().take<Challenge>().nonce, tape[challenge].take<Challenge>().nonce);
  again.send(tape[clients_proof]);
  EXPECT_THAT(again.rejection(), HasSubstr("secret is not"));
  EXPECT_EQ(again.rest(), "");

  for (const bool reflects : {false, true}) {
    const RawListener pretender;
    Future<Endpoint> fooled = client->worker.connect(pretender.address());
    const RawSocket socket = pretender.accept();
    static_cast<void>(socket.receive());
    socket.send(tape[challenge]);
    const WireMessage own_proof = socket.receive();
    socket.send(reflects ? own_proof : tape[listeners_proof]);
    EXPECT_TRUE(fails(fooled, Errc::connection_refused, "the listening side did not prove"));
    EXPECT_THAT(socket.rejection(), HasSubstr("did not prove"));
    EXPECT_EQ(socket.rest(), "");
  }
}

TEST_F(Recorded, TheProofCannotBeSkipped) {
  start();
  carry(ready);
  for (const Step next : {hello, done}) {
    const RawSocket socket{server->listener};
    socket.send(tape[opening]);
    static_cast<void>(socket.receive().take<Challenge>());
    socket.send(tape[next]);
    EXPECT_THAT(socket.rejection(), HasSubstr("out of turn"));
  }
}

TEST_F(Recorded, DoesNotLetAThirdPartyJoinTheEndpoint) {
  start();
  carry(ready);
  const Endpoint peer = must(connecting);
  const Endpoint accepted = must(server->listener.accept());

  const RawSocket replay{server->listener};
  replay.send(tape[join]);
  EXPECT_EQ(replay.rest(), "");

  auto later = tape[join].take<detail::tcp::Join>();
  ++later.socket.epoch;
  const RawSocket forgery{server->listener};
  forgery.send(later);
  static_cast<void>(forgery.receive().take<Challenge>());
  forgery.send(tape[join_proof]);
  EXPECT_EQ(forgery.rest(), "");

  EXPECT_TRUE(server->has_refused(2));
  EXPECT_EQ(accepted.metrics().paths_lost, 0U);
}

TEST_F(Recorded, DoesNotShowTheWayThroughTheUnixSocket) {
  server = std::make_unique<Server>(with_secret("ours", "shm"));
  client = std::make_unique<Side>(with_secret("ours", "shm"), Mode::threaded);
  connecting = client->worker.connect(middle.address());
  carry(welcome);
  const WireMessage offer = await_shm_offer();
  const std::string named = "@" + offer_in(offer).parameters("", 0).socket_name;
  EXPECT_FALSE(attempt([&] { return detail::local::connect_unix(named); }));
  carry_from_shm_offer(offer);
  EXPECT_TRUE(delivers(must(connecting), server->side.worker));
}

TEST_F(Recorded, OneWhoConnectsToTheUnixSocketFirstGetsNothingAndSpoilsNothing) {
  const ScratchFolder folder;
  const Settings settings = with_secret("ours", "shm").set("shm_directory", folder.path());
  server = std::make_unique<Server>(settings);
  client = std::make_unique<Side>(settings, Mode::threaded);
  connecting = client->worker.connect(middle.address());
  carry(welcome);
  const WireMessage offer = await_shm_offer();

  const detail::Fd early = detail::local::connect_unix(std::filesystem::directory_iterator{folder.path()}->path());
  const detail::local::PeerLink::Greeting greeting{offer_in(offer).token, 0};
  const detail::Fd file = detail::make_memory_file("stranger", 64 * MiB);
  ASSERT_TRUE(detail::local::send_message(early.get(), detail::bytes_of(greeting),
                                          std::array{file.get(), file.get(), file.get()}));

  carry_from_shm_offer(offer);
  EXPECT_TRUE(delivers(must(connecting), server->side.worker));
  std::array<std::byte, 64> room{};
  EXPECT_EQ(detail::local::receive_message(early.get(), room).status, detail::local::Received::Status::ended);
}

}  // namespace
}  // namespace weft::test
