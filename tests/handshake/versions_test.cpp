// Peers of other releases: the bytes that released ones send and read, and what later ones may send.
#include "handshake/raw.hpp"

#include <gmock/gmock.h>

namespace weft::test {
namespace {

using namespace std::string_literals;

/// As version 2 sends it with WEFT_TRANSPORTS=tcp, but for the two random ids.
const std::string released_hello =
    "WEFT\x01\x00\x58\x00"s                         // Type 1, 88 bytes.
    "\x02\x00\x00\x00\x02\x00\x00\x00"              // Version 2, and none older.
    "the context's id"                              //
    "00000000-0000-4000-8000-000000000000\0\0\0\0"  // The host.
    "\x00\x00\x40\x00\x00\x00\x00\x00"              // 4 MiB of credit,
    "\x00\x00\x02\x00\x00\x00\x00\x00"              // for 131,072 messages.
    "\x00\x01\x00\x00\x00\x00\x00\x00"s;            // No shm, but tcp.
constexpr std::size_t released_welcome_size = 2008, released_choice_size = 640, released_longest_message = 4096;

/// What a peer says of itself: as released, with these versions, and followed by `rest`.
WireMessage introduction(std::uint16_t type, char newest, char oldest, const std::string& rest) {
  std::string body = released_hello.substr(8) + rest;
  body[0] = newest;
  body[4] = oldest;
  return {type, std::as_bytes(std::span{body})};
}

std::string text_of(detail::Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }

/// This side's first message, as a released peer reads it.
void expect_released_layout(const WireMessage& message, std::size_t least_size) {
  const std::string body = text_of(message.body());
  ASSERT_GE(body.size(), least_size);
  EXPECT_LE(body.size(), released_longest_message);
  EXPECT_EQ(body.substr(4, 4), released_hello.substr(8 + 4, 4)) << "the oldest version";
  EXPECT_EQ(body.substr(64, 18), released_hello.substr(8 + 64, 18)) << "the credits and the lanes";
}

struct Release {
  const char* name;
  char newest;
  std::string more;  ///< What it adds to each message.
};
const std::array other_releases{Release{"this one", 2, ""}, Release{"a later one", 7, std::string(500, '\xff')},
                                Release{"a wordy one", 3, std::string(60'000, '\x55')}};

TEST(Versions, AListenerServesAReleasedClientAndALaterOne) {
  const Server server{{{"transports", "tcp"}}};
  ASSERT_EQ(text_of(introduction(1, 2, 2, "").bytes()), released_hello);
  for (const Release& release : other_releases) {
    SCOPED_TRACE(release.name);
    const RawSocket socket{server.listener};
    socket.send(introduction(1, release.newest, 2, release.more));
    const WireMessage welcome = socket.receive();
    ASSERT_EQ(welcome.type(), 2);
    expect_released_layout(welcome, released_welcome_size);

    // The token, socket 1 in epoch 0, and its role: chunks of 128 KiB, on a rail with one path.
    const std::string join = text_of(welcome.body().subspan(88, 16)) + "\x01\0\0\0\0\0\0\0"s +
                             "\0\0\x02\0\0\0\0\0\0\0\0\0\x01\0\0\0"s + release.more;
    const RawSocket path{server.listener};
    path.send(WireMessage{16, std::as_bytes(std::span{join})});
    EXPECT_EQ(path.receive().type(), 17);
    const RawSocket same_again{server.listener};
    same_again.send(WireMessage{16, std::as_bytes(std::span{join})});
    EXPECT_EQ(same_again.rest(), "");

    socket.send(WireMessage{4, Bytes(released_choice_size)});
    EXPECT_EQ(socket.receive().type(), 5);
    const Endpoint accepted = must(server.listener.accept());
    EXPECT_THAT(accepted.explain(), ::testing::HasSubstr("socket 1 on lo: takes chunks of 128 KiB"));
    // What it added lies where a name does, and is neither ended nor text.
    EXPECT_THAT(accepted.peer_name(), ::testing::MatchesRegex("[?U]{0,256}"));
  }
}

TEST(Versions, AClientConnectsToAReleasedListenerAndToALaterOne) {
  const Side client{{{"transports", "tcp"}, {"paths", "1"}}, Mode::threaded};
  for (const Release& release : other_releases) {
    SCOPED_TRACE(release.name);
    const RawListener listener;
    Future<Endpoint> connecting = client.worker.connect(listener.address());
    const RawSocket socket = listener.accept();
    expect_released_layout(socket.receive(), 88);
    std::string rest = "a sixteen's pass";
    rest.resize(released_welcome_size - 88);
    socket.send(introduction(2, release.newest, 2, rest + release.more));

    const RawSocket path = listener.accept();
    const WireMessage join = path.receive();
    EXPECT_EQ(join.type(), 16);
    EXPECT_EQ(text_of(join.body()).substr(0, 24), "a sixteen's pass\x01\0\0\0\0\0\0\0"s);
    path.send(WireMessage{17, Bytes(8 + release.more.size())});
    EXPECT_EQ(socket.receive().type(), 4);
    socket.send(WireMessage{5, Bytes(8 + release.more.size())});
    EXPECT_THAT(must(connecting).explain(), ::testing::HasSubstr("protocol version 2, no secret"));
  }
}

TEST(Versions, WithNoneInCommonBothSidesAreToldWhichToUpgrade) {
  const Server server;
  const RawSocket later_client{server.listener};
  later_client.send(introduction(1, 9, 8, ""));
  const std::string words =
      "the connecting side speaks versions 8 to 9 of Weft's protocol, and the listening side version 2. Upgrade the "
      "listening side.";
  EXPECT_EQ(later_client.rejection(), words);
  EXPECT_TRUE(server.has_logged(words));
  EXPECT_TRUE(server.has_refused(1));

  const RawSocket older_client{server.listener};
  older_client.send(introduction(1, 1, 1, ""));
  EXPECT_THAT(older_client.rejection(), ::testing::HasSubstr("Upgrade the connecting side"));

  const RawListener later_listener;
  Future<Endpoint> connecting = server.side.worker.connect(later_listener.address());
  const RawSocket socket = later_listener.accept();
  static_cast<void>(socket.receive());
  socket.send(introduction(2, 9, 8, ""));
  EXPECT_TRUE(fails(connecting, Errc::protocol_error, "Upgrade the connecting side"));
  EXPECT_THAT(socket.rejection(), ::testing::HasSubstr("Upgrade the connecting side"));
}

TEST(Versions, TheTermsAreTheNewestVersionAndTheFeaturesInCommon) {
  const detail::Terms terms = detail::agree({5, 2}, 0b0110, {3, 1}, 0b1100);
  EXPECT_EQ(terms.version, 3U);
  EXPECT_EQ(terms.features, 0b0100U);
}

}  // namespace
}  // namespace weft::test
