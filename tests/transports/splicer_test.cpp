// The splicer on a real loopback connection, with a reader that the test holds back.
#include "transports/tcp/splicer.hpp"

#include "transports/net/sockets.hpp"

#include <gtest/gtest.h>
#include <poll.h>
#include <sys/socket.h>

namespace weft::detail::tcp {
namespace {

class SplicedConnection : public ::testing::Test {
 protected:
  static constexpr std::size_t piece_size = 256 * kib + 7;

  void SetUp() override {
    pollfd waiting{listener.get(), POLLIN, 0};
    ASSERT_EQ(::poll(&waiting, 1, 30'000), 1);
    reader = Fd{::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC)};
    ASSERT_EQ(::send(writer.get(), "\0", 1, MSG_NOSIGNAL), 1);
    written = 1;
    read_all();
    splicer.on_read(1, written);
    for (int tries = 0; tries < 100 && offer() == 0; ++tries) {
    }
    ASSERT_GT(written, 1U) << "it got no ring";
  }

  /// Each byte tells its position, and differs from the one that had its place in the ring before.
  static std::byte byte_at(std::uint64_t position) { return static_cast<std::byte>(position % 251); }

  std::size_t offer() {
    std::vector<std::byte> bytes(piece_size);
    for (std::size_t index = 0; index < bytes.size(); ++index) bytes[index] = byte_at(written + index);
    const std::array<iovec, 2> pieces{{{bytes.data(), 33}, {&bytes[33], bytes.size() - 33}}};
    const std::size_t taken = splicer.send(written, pieces, bytes.size());
    written += taken;
    return taken;
  }

  void read_all() {
    for (std::vector<std::byte> bytes(mib); read < written;) {
      const ssize_t count = ::recv(reader.get(), bytes.data(), bytes.size(), 0);
      ASSERT_GT(count, 0);
      for (const std::byte byte : std::span{bytes}.first(static_cast<std::size_t>(count))) {
        if (byte != byte_at(read++)) FAIL() << "byte " << read - 1 << " is wrong";
      }
    }
  }

  EventLoop loop;
  Fd listener = listen_tcp(resolve_at_once({"127.0.0.1", 0}).front());
  Fd writer = start_connect(Address::local_of(listener.get()), {});
  Fd reader;
  Splicer splicer{loop, writer.get()};
  std::uint64_t written = 0;
  std::uint64_t read = 0;
};

TEST_F(SplicedConnection, WritesNoPlaceInTheRingAgainUntilItsReaderHasSaidThatItIsPast) {
  do {
    ASSERT_NO_FATAL_FAILURE(read_all());
  } while (offer() != 0 && written < 16 * mib);
  EXPECT_GT(written, 3 * mib);
  EXPECT_LE(written, 4 * mib + 1);
  splicer.on_read(static_cast<std::uint32_t>(written + 1), written);
  EXPECT_EQ(offer(), 0U);
  splicer.on_read(static_cast<std::uint32_t>(written), written);
  EXPECT_NE(offer(), 0U);
}

TEST_F(SplicedConnection, GoesOnAtTheRightByteAfterAFullSocketTookOnlyAPart) {
  constexpr int small_buffer = 100'000;
  ASSERT_EQ(::setsockopt(writer.get(), SOL_SOCKET, SO_SNDBUF, &small_buffer, sizeof small_buffer), 0);
  int parts = 0;
  while (written < 20 * mib) {
    for (std::size_t taken = 0; (taken = offer()) != 0;) parts += taken != piece_size ? 1 : 0;
    ASSERT_NO_FATAL_FAILURE(read_all());
    splicer.on_read(static_cast<std::uint32_t>(read), written);
  }
  EXPECT_GT(parts, 0);
}

}  // namespace
}  // namespace weft::detail::tcp
