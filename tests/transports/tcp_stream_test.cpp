// Two tcp lanes over TLS, on sockets with so little room that the stream has to hold bytes back.
#include <gtest/gtest.h>
#include <sys/socket.h>

#include <numeric>

#include "lane_fixture.hpp"
#include "transports/tcp/tcp_lane.hpp"

namespace weft::detail {
namespace {

class TcpOverTls : public LaneFixture {
 protected:
  TcpOverTls() {
    std::array<int, 2> sockets{};
    EXPECT_EQ(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, sockets.data()), 0);
    std::array<HandshakeSocket, 2> ends{HandshakeSocket{loop, Fd{sockets[0]}}, HandshakeSocket{loop, Fd{sockets[1]}}};
    const std::array handshakes{ends[0].secure(std::make_unique<TlsSession>(Party::connecting, SharedKey{})),
                                ends[1].secure(std::make_unique<TlsSession>(Party::listening, SharedKey{}))};
    EXPECT_TRUE(
        run_until([&] { return std::ranges::count_if(handshakes, &HandshakeSocket::Awaiter::await_ready) == 2; }));
    for (const std::size_t side : {0, 1}) {
      const int room = 8 * kib;
      ::setsockopt(sockets.at(side), SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
      SecuredSocket link = ends.at(side).release();
      lanes.at(side) =
          tcp::make_lane(environment, {.message_socket = std::move(link.socket), .session = std::move(link.session)});
      lanes.at(side)->start(sinks.at(side));
    }
  }

  std::array<RecordingSink, 2> sinks;
  std::array<std::unique_ptr<Lane>, 2> lanes;
};

TEST_F(TcpOverTls, DeliversFramesAndThenTheGoodbye) {
  const std::vector<std::string> frames{"first", std::string(5000, 'x'), "last"};
  for (const std::string& frame : frames) send_frame(*lanes[0], frame);
  ASSERT_TRUE(run_until([&] { return sinks[1].frames.size() == frames.size(); }));
  EXPECT_EQ(sinks[1].frames, frames);

  lanes[0]->close();
  ASSERT_TRUE(run_until([&] { return sinks[0].is_closed && sinks[1].is_closed; }));
  EXPECT_EQ(sinks[1].loss.code(), Errc::closed);
}

TEST_F(TcpOverTls, CallsAFrameSentOnlyWhenTheKernelHasAllOfIt) {
  const std::uint64_t mark = send_frame(*lanes[0], std::string(100'000, 'x'));
  EXPECT_NE(mark, 0U);
  ASSERT_TRUE(run_until([&] { return sinks[0].sent_mark == mark; }));
  lanes[0].reset();
  ASSERT_TRUE(run_until([&] { return sinks[1].is_closed; }));
  EXPECT_EQ(sinks[1].frames.size(), 1U);
}

TEST_F(TcpOverTls, GoesOnAcrossAChangeOfKey) {
  for (std::size_t sent = 1; sent <= 70'000; ++sent) {  // The key changes after 65,536 records.
    send_frame(*lanes[0], "x");
    ASSERT_TRUE(run_until([&] { return sinks[1].frames.size() == sent; }));
  }
}

TEST_F(TcpOverTls, WritesAndReadsChunks) {
  std::vector<std::uint16_t> source(400'000);
  std::iota(source.begin(), source.end(), 0);
  std::vector<std::uint16_t> target(source.size());
  std::vector<std::uint16_t> copy(source.size());
  const Region region =
      domain->register_memory(std::as_writable_bytes(std::span{target}), Access::read_write, true, {});

  for (const Direction direction : {Direction::write, Direction::read}) {
    const auto local = std::as_writable_bytes(std::span{direction == Direction::write ? source : copy});
    const Segment segment{local.data(), 0, local.size()};
    Chunk chunk;
    chunk.direction = direction;
    chunk.key = decode_key(region.key()).handle;
    chunk.range = {&segment, 0, segment.size, 1};
    sinks[0].completions.clear();
    lanes[0]->post(chunk);
    ASSERT_TRUE(run_until([&] { return !sinks[0].completions.empty(); }));
    EXPECT_EQ(sinks[0].completions.front().status, ChunkStatus::done);
  }
  EXPECT_EQ(target, source);
  EXPECT_EQ(copy, source);
}

}  // namespace
}  // namespace weft::detail
