// What a relay between two peers can see and change.
#include "handshake/raw.hpp"

#include <gmock/gmock.h>
#include <openssl/err.h>
#include <poll.h>

#include <atomic>
#include <thread>

namespace weft::test {
namespace {

/// Forwards a port, and records what passes. It flips one bit on one connection.
class Tap {
 public:
  struct Flip {
    std::size_t connection = SIZE_MAX;
    bool is_to_listener = true;
    std::size_t offset = 0;
  };

  Tap(const Listener& listener, Flip flip) : listener_(listener), flip_(flip) {}
  ~Tap() { stop(); }

  [[nodiscard]] std::string address() const { return front_.address(); }
  /// Ends all forwarding.
  bool has_seen(std::span<const std::byte> bytes) {
    stop();
    return std::ranges::any_of(ends_, [&](const End& end) { return !std::ranges::search(end.heard, bytes).empty(); });
  }

 private:
  struct End {
    std::optional<RawSocket> socket;
    Bytes heard{};
  };

  void stop() {
    is_stopping_ = true;
    if (thread_.joinable()) thread_.join();
  }

  void run() {
    while (!is_stopping_) {
      std::vector<pollfd> all{{front_.descriptor(), POLLIN, 0}};
      for (const End& end : ends_) all.push_back({end.socket ? end.socket->descriptor() : -1, POLLIN, 0});
      ::poll(all.data(), all.size(), 5);
      for (std::size_t index = 1; index < all.size(); ++index) {
        if (all[index].revents != 0 && ends_[index - 1].socket) forward(index - 1);
      }
      if (all[0].revents == 0) continue;
      ends_.push_back({front_.accept()});
      ends_.push_back({RawSocket{listener_}});
    }
  }

  void forward(std::size_t index) {
    End& from = ends_[index];
    End& to = ends_[index ^ 1U];
    Bytes piece(64 * KiB);
    piece.resize(std::max<ssize_t>(::recv(from.socket->descriptor(), piece.data(), piece.size(), 0), 0));
    const std::size_t at = flip_.offset - from.heard.size();
    if (index / 2 == flip_.connection && (index % 2 == 0) == flip_.is_to_listener && at < piece.size())
      piece[at] ^= std::byte{1};
    from.heard.insert(from.heard.end(), piece.begin(), piece.end());
    if (!piece.empty() && to.socket->write(piece)) return;
    from.socket.reset();
    to.socket.reset();
  }

  const Listener& listener_;
  Flip flip_;
  RawListener front_;
  std::deque<End> ends_;  // For each connection the client's, and then the listener's.
  std::atomic<bool> is_stopping_{false};
  std::thread thread_{&Tap::run, this};
};

Settings over_tcp(Settings extra = {}) { return extra.set("transports", "tcp").set("paths", 1); }

/// Sends a key and a message, and puts and reads, through a tap.
struct Tapped {
  Tapped(const Settings& listening, const Settings& connecting, Tap::Flip flip = {})
      : server(over_tcp(listening)), tap(server.listener, flip), client(over_tcp(connecting), Mode::threaded) {}

  void exchange() {
    client.peer = must(client.worker.connect(tap.address()));
    must(client.peer.send(Tag{9}, key));
    const RemoteRegion remote = client.context.import_key(must(server.side.worker.receive(Tag{9})).bytes);
    Sends sends;
    sends.add(client.peer, Tag{1}, 50'000, 1);
    EXPECT_TRUE(receives(server.side.worker, Tag{1}, 50'000, 1));
    EXPECT_TRUE(sends.finish());
    const Region copy = client.memory(Memory::heap, large_size);
    must(client.peer.put(client.filled(Memory::heap, large_size, 2), remote, {}, Completion::visible_at_target));
    must(client.peer.read(copy, remote));
    EXPECT_TRUE(holds(copy.bytes(), 2));
  }

  Server server;
  Tap tap;
  Side client;
  Region target = server.side.memory(Memory::heap, large_size);
  Key key = target.key();
};

TEST(Relay, SeesNoPayloadOrKeyUnlessBothSidesTrustTheNetwork) {
  const Settings trusting{{"network", "trusted"}};
  const Settings secret{{"secret", "ours"}};
  for (const auto& [listening, connecting, is_clear] : {std::tuple{Settings{}, Settings{}, false},
                                                        {secret, secret, false},
                                                        {trusting, {}, false},
                                                        {{}, trusting, false},
                                                        {trusting, trusting, true}}) {
    Tapped link{listening, connecting};
    link.exchange();
    EXPECT_THAT(link.client.peer.explain(), ::testing::HasSubstr(is_clear ? "\nnot encrypted: WEFT_NETWORK is trusted"
                                                                          : "\nencrypted with TLS 1.3"));
    EXPECT_EQ(link.tap.has_seen(pattern(32, 1)), is_clear);
    EXPECT_EQ(link.tap.has_seen(pattern(32, 2)), is_clear);
    EXPECT_EQ(link.tap.has_seen(std::as_bytes(std::span{link.key})), is_clear);
    const std::string name = link.client.peer.peer_name();
    EXPECT_FALSE(link.tap.has_seen(std::as_bytes(std::span{name}))) << "the handshake is always encrypted";
  }
}

TEST(Relay, WithNoneOneUsersProcessesNeedNoEncryption) {
  const Server server{over_tcp()};
  const Side client{over_tcp(), Mode::threaded};
  EXPECT_THAT(must(client.worker.connect(server.listener.address())).explain(),
              ::testing::HasSubstr("the peer is this user's, on this host\nnot encrypted: data stays on this host"));
}

TEST(Relay, AFlippedBitEndsItsSocketAndWhatWasOnItIsSentAgain) {
  for (const Tap::Flip flip : {Tap::Flip{0, true, 30'000}, Tap::Flip{1, true, 300'000}, Tap::Flip{1, false, 300'000}}) {
    const Settings settings{{"packing", "never"}};
    Tapped link{settings, settings, flip};
    link.exchange();
    EXPECT_TRUE(comes_true([&] { return link.client.peer.metrics().paths_lost == 1; }));
  }
}

TEST(Relay, AFlippedBitInTheHandshakeEndsIt) {
  // Between them these lie in TLS's own messages, in Hello and in Welcome.
  for (const Tap::Flip flip :
       {Tap::Flip{0, true, 100}, Tap::Flip{0, true, 700}, Tap::Flip{0, false, 45}, Tap::Flip{0, false, 900}}) {
    const Tapped link{{}, {}, flip};
    EXPECT_TRUE(
        fails(link.client.worker.connect(link.tap.address()), {Errc::connection_refused, Errc::protocol_error}));
    EXPECT_FALSE(link.server.listener.accept().wait_for(1ms));
  }
}

TEST(HostsOpenSsl, FindsNoErrorOfWeftsAndItsOwnBreakNothing) {
  const Server server{over_tcp()};
  Tap broken{server.listener, {0, false, 900}};
  Tap sound{server.listener, {}};
  const Side client{over_tcp(), Mode::inline_progress};
  EXPECT_TRUE(fails(client.worker.connect(broken.address()), Errc::protocol_error, "changed on its way"));
  EXPECT_EQ(::ERR_peek_error(), 0U);

  const Endpoint peer = must(client.worker.connect(sound.address()));
  ERR_raise(ERR_LIB_USER, 1);
  EXPECT_TRUE(delivers(peer, server.side.worker));
  EXPECT_EQ(peer.metrics().paths_lost, 0U);
  EXPECT_EQ(ERR_GET_LIB(::ERR_get_error()), ERR_LIB_USER);
}

}  // namespace
}  // namespace weft::test
