// The limits of tcp: one loopback connection between two processes, neither of which ever sleeps.
#include "limits/limits.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <string_view>
#include <system_error>

#include "support/child.hpp"

namespace weft::bench {
namespace {

template <class Number>
Number checked(Number result, const char* call) {
  if (result < 0) throw std::system_error{errno, std::generic_category(), call};
  return result;
}

class Socket {
 public:
  Socket() : Socket(checked(socket(AF_INET, SOCK_STREAM, 0), "socket")) {}
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket() { close(descriptor_); }

  [[nodiscard]] sockaddr_in listen() const {
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    socklen_t size = sizeof address;
    checked(bind(descriptor_, reinterpret_cast<sockaddr*>(&address), size), "bind");
    checked(::listen(descriptor_, 1), "listen");
    checked(getsockname(descriptor_, reinterpret_cast<sockaddr*>(&address), &size), "getsockname");
    return address;
  }
  [[nodiscard]] Socket accept() const { return Socket{checked(::accept(descriptor_, nullptr, nullptr), "accept")}; }
  void connect(const sockaddr_in& address) const {
    checked(::connect(descriptor_, reinterpret_cast<const sockaddr*>(&address), sizeof address), "connect");
  }

  void write(std::span<const std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t sent = send(descriptor_, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
      bytes = bytes.subspan(moved(sent, POLLOUT));
    }
  }
  void read(std::span<std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t got = recv(descriptor_, bytes.data(), bytes.size(), MSG_DONTWAIT);
      if (got == 0) throw std::system_error{ECONNRESET, std::generic_category(), "recv"};
      bytes = bytes.subspan(moved(got, bytes.size() > sizeof(std::uint64_t) ? POLLIN : 0));
    }
  }
  void write_word(std::uint64_t word) const { write(std::as_bytes(std::span{&word, 1})); }
  [[nodiscard]] std::uint64_t read_word() const {
    std::uint64_t word = 0;
    read(std::as_writable_bytes(std::span{&word, 1}));
    return word;
  }

 private:
  /// The buffers' sizes are left to the kernel: fixed ones of 128 and 512 KiB were slower.
  explicit Socket(int descriptor) : descriptor_(descriptor) {
    const int on = 1;
    checked(setsockopt(descriptor_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "TCP_NODELAY");
  }

  /// The bytes that a call moved. If none, it first spins for `events`: unlike a retry, that leaves the socket
  /// unlocked.
  [[nodiscard]] std::size_t moved(ssize_t result, short events) const {
    if (result >= 0 || errno != EAGAIN) return static_cast<std::size_t>(checked(result, "a socket call"));
    for (pollfd wanted{descriptor_, events, 0}; events != 0 && poll(&wanted, 1, 0) == 0;) {
    }
    return 0;
  }

  int descriptor_;
};

/// Runs `far` in the child and `near` here, each with its end of a new connection.
void connected(const auto& far, const auto& near) {
  const Socket listener;
  child::start([=, address = listener.listen()] {
    const Socket socket;
    socket.connect(address);
    far(socket);
  });
  near(listener.accept());
  child::finish();
}

void round_trip(benchmark::State& state) {
  const auto echo = [](const Socket& socket) {
    for (std::uint64_t word = 0; (word = socket.read_word()) != 0;) socket.write_word(word);
  };
  connected(echo, [&](const Socket& socket) {
    std::uint64_t word = 0;
    time_round_trips(state, 1, [&] {
      socket.write_word(++word);
      verify(socket.read_word() == word, "an echo");
    });
    socket.write_word(0);
  });
}

/// A request says how many writes of `size` bytes to answer with: all at once for a stream, or else one.
void fetch(benchmark::State& state, std::size_t size, bool is_stream) {
  const auto answer = [size](const Socket& socket) {
    const HeapMemory source{size, fresh};
    while (std::uint64_t count = socket.read_word()) {
      for (; count != 0; --count) socket.write(source.bytes());
    }
  };
  connected(answer, [&](const Socket& socket) {
    const HeapMemory target{size, stale};
    const auto work = [&](std::uint64_t count) {
      for (std::uint64_t i = 0; i < count; ++i) {
        if (i == 0 || !is_stream) socket.write_word(is_stream ? count : 1);
        socket.read(target.bytes());
      }
    };
    work(1 + 8 * MiB / size);  // Lets the connection's windows open.
    write_pattern(target.bytes(), stale);
    time_stream(state, size, work);
    socket.write_word(0);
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
