// The limits of tcp: one loopback connection between two processes, neither of which ever sleeps.
#include "limits/limits.hpp"

#include "support/child.hpp"
#include "support/socket.hpp"

namespace weft::bench {
namespace {

void write_word(const Socket& socket, std::uint64_t word) { socket.write(std::as_bytes(std::span{&word, 1})); }

std::uint64_t read_word(const Socket& socket) {
  std::uint64_t word = 0;
  socket.read(std::as_writable_bytes(std::span{&word, 1}));
  return word;
}

/// Runs `far` in the child and `near` here, each with its end of a new connection.
void connected(const auto& far, const auto& near) {
  Socket mine;
  child::start([=, address = mine.listen()] {
    const Socket socket;
    socket.connect(address);
    far(socket);
  });
  mine.accept();
  near(mine);
  child::finish();
}

void round_trip(benchmark::State& state) {
  const auto echo = [](const Socket& socket) {
    for (std::uint64_t word = 0; (word = read_word(socket)) != 0;) write_word(socket, word);
  };
  connected(echo, [&](const Socket& socket) {
    std::uint64_t word = 0;
    time_round_trips(state, 1, [&] {
      write_word(socket, ++word);
      verify(read_word(socket) == word, "an echo");
    });
    write_word(socket, 0);
  });
}

/// A request says how many writes of `size` bytes to answer with: all at once for a stream, or else one.
void fetch(benchmark::State& state, std::size_t size, bool is_stream) {
  const auto answer = [size](const Socket& socket) {
    const HeapMemory source{size, fresh};
    while (std::uint64_t count = read_word(socket)) {
      for (; count != 0; --count) socket.write(source.bytes());
    }
  };
  connected(answer, [&](const Socket& socket) {
    const HeapMemory target{size, stale};
    const auto work = [&](std::uint64_t count) {
      for (std::uint64_t i = 0; i < count; ++i) {
        if (i == 0 || !is_stream) write_word(socket, is_stream ? count : 1);
        socket.read(target.bytes());
      }
    };
    work(1 + 8 * MiB / size);  // Lets the connection's windows open.
    write_pattern(target.bytes(), stale);
    time_stream(state, size, work);
    write_word(socket, 0);
    verify_pattern(target.bytes(), fresh);
  });
}

}  // namespace

void add_socket_cases() {
  add_case("tcp/round_trip", round_trip);
  add_cases("tcp/stream", {4 * KiB, 64 * KiB, 128 * KiB, MiB, 64 * MiB},
            [](benchmark::State& state, std::size_t size) { fetch(state, size, true); });
  add_cases("tcp/answer", {MiB, 64 * MiB},
            [](benchmark::State& state, std::size_t size) { fetch(state, size, false); });
}

}  // namespace weft::bench
