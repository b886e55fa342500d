// Peers of another wire version, and peers that take the transports' steps out of turn.
#include "engine/support/text.hpp"
#include "handshake/raw.hpp"

#include <gmock/gmock.h>

namespace weft::test {
namespace {

using detail::TransportStep;
using detail::wire_version;
using ::testing::HasSubstr;

/// Of another version's first message, only the version at its start is known.
WireMessage of_version(std::uint16_t type, std::uint32_t version, std::size_t size) {
  Bytes body(size, std::byte{0x55});
  std::memcpy(body.data(), &version, sizeof version);
  return {type, body};
}

/// The `Hello` of a peer on an unknown host that allows these transports.
detail::Hello hello_with(std::initializer_list<std::string_view> transports) {
  detail::Hello hello;
  std::size_t count = 0;
  for (const std::string_view name : transports) hello.side.transports.at(count++) = {name, 1};
  return hello;
}

WireMessage step_of(std::string_view transport) { return TransportStep{transport, 0}.with({}); }

TEST(Versions, AListenerTellsAClientOfAnotherWhichSideToUpgrade) {
  const Server server;
  const RawSocket later_client{server.listener};
  later_client.send(of_version(detail::Opening::type, wire_version + 1, 60'000));
  const std::string words = detail::concat("the connecting side speaks version ", wire_version + 1,
                                           " of Weft's protocol, and the listening side version ", wire_version,
                                           ". Upgrade the listening side.");
  EXPECT_EQ(later_client.rejection(), words);
  EXPECT_TRUE(server.has_logged(words));
  EXPECT_TRUE(server.has_refused(1));

  const RawSocket older_client{server.listener};
  older_client.send(of_version(detail::Opening::type, wire_version - 1, 88));
  EXPECT_THAT(older_client.rejection(), HasSubstr("Upgrade the connecting side"));
  EXPECT_TRUE(server.serves());
}

TEST(Versions, AClientTellsAListenerOfAnotherWhichSideToUpgrade) {
  const Side client{{}, Mode::threaded};
  for (const auto& [version, words] : {std::pair{wire_version + 1, "Upgrade the connecting side"},
                                       std::pair{wire_version - 1, "Upgrade the listening side"}}) {
    const RawListener listener;
    Future<Endpoint> connecting = client.worker.connect(listener.address());
    const RawSocket socket = listener.accept();
    EXPECT_EQ(socket.receive().take<detail::Opening>().version, wire_version);
    socket.send(of_version(detail::Terms::type, version, 2008));
    EXPECT_TRUE(fails(connecting, Errc::protocol_error, words));
    EXPECT_THAT(socket.rejection(), HasSubstr(words));
  }
}

TEST(Versions, TheFirstMessageOpensWithTheNewestAndTheOldestThatItsSenderSpeaks) {
  std::array<std::uint32_t, 2> words{};
  std::memcpy(words.data(), WireMessage::of(detail::Opening{}).body().data(), sizeof words);
  EXPECT_THAT(words, ::testing::Each(wire_version));
}

TEST(Handshake, ByHandGivesAnEndpointThatASocketJoinsOnlyOnce) {
  const Server server{{{"transports", "tcp"}}};
  RawSocket socket{server.listener};
  detail::Hello hello = hello_with({"unheard_of", "tcp"});
  hello.worker.characters.fill('\xff');  // It is neither ended nor text.
  socket.open().send(hello);

  const detail::tcp::Knock knock{socket.receive().take<detail::Welcome>().token};
  const auto ask_to_join = [&](const detail::SharedKey& key) {
    RawSocket path{server.listener};
    path.send(knock);
    path.secure(std::make_unique<detail::TlsSession>(detail::Party::connecting, key));
    path.send(detail::tcp::Join{{1, 0}, {128 * KiB, 0, 0, 1}});
    return path;
  };
  EXPECT_ANY_THROW(ask_to_join({})) << "the token alone must not do";
  const RawSocket path = ask_to_join(detail::join_key(socket.session()));
  EXPECT_TRUE(path.receive().holds<detail::tcp::Joined>());
  EXPECT_EQ(ask_to_join(detail::join_key(socket.session())).rest(), "");

  socket.send(detail::Done{});
  EXPECT_TRUE(socket.receive().holds<detail::Ready>());
  const Endpoint accepted = must(server.listener.accept());
  EXPECT_THAT(accepted.explain(), HasSubstr("socket 1 on lo: takes chunks of 128 KiB"));
  EXPECT_THAT(accepted.explain(),
              HasSubstr(detail::concat("protocol version ", wire_version, ", the peer is this user's")));
  EXPECT_THAT(accepted.peer_name(), ::testing::MatchesRegex("[?]{1,256}"));
}

TEST(Handshake, RefusesATransportsStepThatIsOutOfTurn) {
  const Server server{{{"transports", "shm,tcp"}}};
  const WireMessage declined = TransportStep{std::string_view{"shm"}, 1}.with(detail::HandshakeSection{Bytes(640)});
  const std::vector<std::pair<std::string, std::vector<WireMessage>>> cases{
      {"an unknown transport", {step_of("unheard_of")}},
      {"one that the listener leaves out", {step_of("verbs")}},
      {"tcp, which negotiates nothing", {step_of("tcp")}},
      {"a second turn", {declined, step_of("shm")}},
      {"another transport during a turn", {step_of("shm"), step_of("cuda_ipc")}},
      {"the end during a turn", {step_of("shm"), WireMessage::of(detail::Done{})}},
  };
  for (const auto& [name, messages] : cases) {
    SCOPED_TRACE(name);
    RawSocket socket{server.listener};
    socket.open().send(hello_with({"shm", "tcp", "verbs", "cuda_ipc", "unheard_of"}));
    for (const WireMessage& message : messages) socket.send(message);
    EXPECT_THAT(socket.rest(), HasSubstr("out of turn"));
  }
  EXPECT_TRUE(server.has_refused(cases.size()));
  EXPECT_TRUE(server.serves());
}

TEST(Handshake, AnOfferThatIsCutShortIsDeclined) {
  const Side client{{{"transports", "shm"}}, Mode::threaded};
  const RawListener listener;
  Future<Endpoint> connecting = client.worker.connect(listener.address());
  RawSocket socket = listener.accept();
  static_cast<void>(socket.answer().receive());
  detail::Welcome welcome;
  welcome.side = hello_with({"shm"}).side;
  socket.send(welcome);
  EXPECT_EQ(socket.receive().take<TransportStep>().transport.text(), "shm");
  socket.send(step_of("shm"));
  EXPECT_EQ(socket.receive().take<TransportStep>().is_declined, 1);
  EXPECT_TRUE(fails(connecting, Errc::unreachable, "No shm: the peer's part of the handshake is cut short"));
}

}  // namespace
}  // namespace weft::test
