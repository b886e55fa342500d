// The shared secret, and the key that one user's processes hand each other: who connects, and who is told what.
#include "handshake/raw.hpp"
#include "support/proxy.hpp"
#include "support/scratch_folder.hpp"
#include "transports/local/link_negotiation.hpp"
#include "transports/local/unix_socket.hpp"

#include <gmock/gmock.h>

namespace weft::test {
namespace {

using detail::Proof;
using ::testing::HasSubstr;

Settings with_secret(const std::string& secret, const std::string& transports = "tcp") {
  Settings settings{{"transports", transports}, {"paths", "1"}};
  return secret.empty() ? settings : settings.set("secret", secret);
}

TEST(Secret, LetsThoseWhoHoldItConnectOnEveryLane) {
  for (const std::string& lane : all_lanes()) {
    const Server server{with_secret("warp and weft", lane)};
    EXPECT_TRUE(server.serves(with_secret("warp and weft", lane))) << lane;
    EXPECT_TRUE(server.has_refused(0));
    EXPECT_TRUE(server.has_dropped(0));
  }
}

TEST(Secret, BothSidesSayWhichLacksItOrThatTheyDiffer) {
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

TEST(Secret, OfTheListenerMayBeGivenToConnect) {
  const std::string drawn = "random:" + std::string(64, 'a'), own = "random:" + std::string(64, 'b');
  const Server server{with_secret(drawn)};
  for (const Settings& settings : {Settings{}, with_secret(own)}) {
    const Side client{settings, Mode::threaded};
    const std::string address = server.listener.address();
    EXPECT_THAT(must(client.worker.connect(address, drawn + "\n")).explain(), HasSubstr("secret proved"));
    EXPECT_TRUE(fails(client.worker.connect(address, own), Errc::connection_refused, "is not the listening side's"));
    EXPECT_TRUE(fails(client.worker.connect(address), Errc::connection_refused, "secret"));
    EXPECT_TRUE(fails(client.worker.connect(address, " "), Errc::invalid_argument, "the secret is empty"));
  }
}

TEST(Secret, CanBeChangedOneHostAtATime) {
  ScratchFolder folder;
  const std::array stages{with_secret("old"), with_secret("old").set("second_secret_file", folder.write("a", "new\n")),
                          with_secret("new").set("second_secret_file", folder.write("b", "old\n")), with_secret("new")};
  for (std::size_t stage = 1; stage < stages.size(); ++stage) {
    EXPECT_TRUE(Server{stages[stage]}.serves(stages[stage - 1])) << stage;
    EXPECT_TRUE(Server{stages[stage - 1]}.serves(stages[stage])) << stage;
  }
  EXPECT_FALSE(Server{stages.back()}.serves(stages.front()));
}

TEST(Secret, LostPathsAreDialledAndProvedAgain) {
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

TEST(Secret, IsNotWaivedByAllowingAnyone) {
  const Server server{with_secret("ours").set("allow", "anyone")};
  const Side client{{{"allow", "anyone"}}, Mode::threaded};
  EXPECT_TRUE(fails(client.worker.connect(server.listener.address()), Errc::connection_refused, "has a secret"));
}

TEST(Secret, ItsNameFromARecordingIsNoGoodWithoutIt) {
  const Server server{with_secret("ours")};
  const Side client{with_secret("ours"), Mode::threaded};
  const RawListener pretender;
  Future<Endpoint> fooled = client.worker.connect(pretender.address());
  RawSocket from_client = pretender.accept();
  const WireMessage opening = from_client.receive();
  from_client.send(detail::Terms{.proof = Proof::secret});
  EXPECT_ANY_THROW(
      from_client.secure(std::make_unique<detail::TlsSession>(detail::Party::listening, detail::SharedKey{})));
  EXPECT_TRUE(fails(fooled, Errc::connection_refused, "TLS"));

  RawSocket to_server{server.listener};
  to_server.send(opening);
  EXPECT_TRUE(to_server.receive().holds<detail::Terms>());
  EXPECT_ANY_THROW(
      to_server.secure(std::make_unique<detail::TlsSession>(detail::Party::connecting, detail::SharedKey{})));
  EXPECT_TRUE(server.has_refused(1));
}

TEST(Secret, AClientTakesNoOtherProofThanItAskedFor) {
  for (const char* secret : {"ours", ""}) {
    const Side client{with_secret(secret), Mode::threaded};
    for (const detail::Terms& terms :
         {detail::Terms{.proof = Proof::none}, detail::Terms{.proof = Proof::user},
          detail::Terms{.proof = Proof::certificate}, detail::Terms{.proof = Proof::secret, .secret_index = 1}}) {
      const RawListener pretender;
      Future<Endpoint> fooled = client.worker.connect(pretender.address());
      const RawSocket socket = pretender.accept();
      static_cast<void>(socket.receive());
      socket.send(terms);
      EXPECT_TRUE(fails(fooled, Errc::connection_refused, *secret != '\0' ? "another proof" : "`weft secret FILE`"));
    }
  }
}

TEST(NoSecret, AClientThatIsNotOnThisHostIsToldWhatToDoAndSoIsTheLog) {
  const Server server;
  const std::string words = "Run `weft secret FILE`, copy the file to both, and set WEFT_SECRET_FILE to it.";
  for (const Proof demanded : {Proof::user, Proof::none}) {
    const RawSocket stranger{server.listener};
    stranger.send(detail::Opening{.demanded = demanded});
    EXPECT_THAT(stranger.rejection(), HasSubstr(words));
  }
  EXPECT_TRUE(server.has_logged(words));
}

TEST(NoSecret, AListenerLogsWhyAClientDoesNotAcceptItsTerms) {
  const Server server{{{"allow", "anyone"}}};
  const RawSocket client{server.listener};
  client.send(detail::Opening{.demanded = Proof::none});
  EXPECT_EQ(client.receive().take<detail::Terms>().proof, Proof::none);
  client.send(detail::Rejection{0, std::string_view{"on second thoughts"}});
  EXPECT_TRUE(server.has_logged("the peer refused: on second thoughts"));
}

TEST(NoSecret, OneWhoConnectsToTheUnixSocketOfShmFirstGetsNothingAndSpoilsNothing) {
  const ScratchFolder folder;
  const Server server{with_secret("", "shm").set("shm_directory", folder.path())};
  RawSocket socket{server.listener};
  detail::Hello hello;
  hello.side.transports[0] = {std::string_view{"shm"}, 1};
  socket.open().send(hello);
  static_cast<void>(socket.receive());
  const WireMessage step = detail::TransportStep{std::string_view{"shm"}, 0}.with({});
  socket.send(step);
  static_cast<void>(socket.receive());

  const detail::Fd early = detail::local::connect_unix(std::filesystem::directory_iterator{folder.path()}->path());
  const detail::Fd file = detail::make_memory_file("stranger", 64 * MiB);
  ASSERT_TRUE(detail::local::send_message(early.get(), detail::bytes_of(detail::local::PeerLink::Greeting{}),
                                          std::array{file.get(), file.get()}));
  const auto offer = detail::HandshakeSection::of(socket.session().export_key("transport shm"));
  const detail::Domain domain;
  const auto link = detail::local::PeerLink::connect(
      offer.as<detail::local::LinkOffer>().parameters(folder.path(), 64 * MiB), domain);
  socket.send(detail::TransportStep{std::string_view{"shm"}, 0}.with(detail::HandshakeSection{Bytes(640)}));
  EXPECT_EQ(socket.receive().take<detail::TransportStep>().is_declined, 0);
  std::array<std::byte, 64> room{};
  EXPECT_EQ(detail::local::receive_message(early.get(), room).status, detail::local::Received::Status::ended);
}

}  // namespace
}  // namespace weft::test
