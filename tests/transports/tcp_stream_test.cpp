// Two tcp lanes over a stream that behaves as TLS would: it changes the bytes, and buffers them in both directions.
#include <gtest/gtest.h>
#include <sys/socket.h>

#include <numeric>

#include "lane_fixture.hpp"
#include "transports/tcp/tcp_lane.hpp"

namespace weft::detail {
namespace {

/// Inverts every byte. It reads ahead of its caller, and hands over and accepts only a few hundred bytes at a time.
class InvertingStream final : public Stream {
 public:
  InvertingStream(EventLoop& loop, Fd socket, Callback on_ready, std::size_t& bytes_written)
      : inner_(make_socket_stream(loop, std::move(socket), on_ready)), bytes_written_(bytes_written) {}

  Result read(std::span<const iovec> buffers) override {
    if (unread_.empty()) {
      const iovec room{input_.data(), input_.size()};
      const Result result = inner_->read({&room, 1});
      if (result.status != Status::ok) return result;
      unread_ = std::span{input_}.first(result.bytes);
    }
    const std::size_t count = std::min({unread_.size(), buffers[0].iov_len, std::size_t{333}});
    std::ranges::transform(unread_.first(count), static_cast<std::byte*>(buffers[0].iov_base), std::bit_not{});
    unread_ = unread_.subspan(count);
    return {.bytes = count};
  }

  Result write(std::span<const iovec> buffers) override {
    std::array<std::byte, 777> output{};
    const iovec record{output.data(), std::min(output.size(), buffers[0].iov_len)};
    const Bytes plain{static_cast<const std::byte*>(buffers[0].iov_base), record.iov_len};
    std::ranges::transform(plain, output.begin(), std::bit_not{});
    const Result result = inner_->write({&record, 1});
    bytes_written_ += result.bytes;
    return result;
  }

  void await_readable() override { inner_->await_readable(); }
  void await_writable() override { inner_->await_writable(); }
  void shut_down_reads() noexcept override { inner_->shut_down_reads(); }
  [[nodiscard]] SocketHealth health() const noexcept override { return inner_->health(); }

 private:
  std::unique_ptr<Stream> inner_;
  std::size_t& bytes_written_;
  std::array<std::byte, 4096> input_{};
  Bytes unread_;
};

class TcpOverAnotherStream : public LaneFixture {
 protected:
  TcpOverAnotherStream() {
    std::array<int, 2> sockets{};
    EXPECT_EQ(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, sockets.data()), 0);
    for (const std::size_t side : {0, 1}) {
      tcp::LaneSetup setup;
      setup.message_socket = Fd{sockets.at(side)};
      setup.make_stream = [this](EventLoop& its_loop, Fd socket, Callback on_ready) {
        return std::make_unique<InvertingStream>(its_loop, std::move(socket), on_ready, bytes_written);
      };
      lanes.at(side) = tcp::make_lane(environment, std::move(setup));
      lanes.at(side)->start(sinks.at(side));
    }
  }

  std::size_t bytes_written = 0;
  std::array<RecordingSink, 2> sinks;
  std::array<std::unique_ptr<Lane>, 2> lanes;
};

TEST_F(TcpOverAnotherStream, DeliversFramesAndThenTheGoodbye) {
  const std::vector<std::string> frames{"first", std::string(5000, 'x'), "last"};
  for (const std::string& frame : frames) send_frame(*lanes[0], frame);
  ASSERT_TRUE(run_until([&] { return sinks[1].frames.size() == frames.size(); }));
  EXPECT_EQ(sinks[1].frames, frames);
  EXPECT_GT(bytes_written, 5000U);

  lanes[0]->close();
  ASSERT_TRUE(run_until([&] { return sinks[0].is_closed && sinks[1].is_closed; }));
  EXPECT_EQ(sinks[1].loss.code(), Errc::closed);
}

TEST_F(TcpOverAnotherStream, WritesAndReadsChunks) {
  std::vector<std::uint16_t> source(20'000);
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
