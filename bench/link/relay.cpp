// Each direction is one queue, as in a router: bytes are taken in while it is short, and leave when they are due.
#include "link/relay.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <deque>
#include <thread>
#include <vector>

#include "support/figures.hpp"

namespace weft::bench {
namespace {

using RelayClock = std::chrono::steady_clock;

sockaddr_in on_loopback(std::uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
}

class Relay {
 public:
  Relay(int listener, std::uint16_t to_port, double bytes_per_second)
      : listener_(listener), to_port_(to_port), bytes_per_second_(bytes_per_second) {}

  [[noreturn]] void run() {
    for (std::vector<pollfd> waits;;) {
      waits.assign(1, {listener_, POLLIN, 0});
      auto wake_at = RelayClock::now() + std::chrono::milliseconds{1};
      for (Stream& stream : streams_) {
        const bool is_blocked = deliver(stream);
        const bool has_room = busy_until_.at(stream.direction) < RelayClock::now() + longest_queue;
        waits.push_back({has_room && !is_blocked && !stream.has_ended ? stream.from : -1, POLLIN, 0});
        waits.push_back({is_blocked ? stream.to : -1, POLLOUT, 0});
        if (!is_blocked && !stream.packets.empty()) wake_at = std::min(wake_at, stream.packets.front().due);
      }
      const timespec time{0, std::max<long>((wake_at - RelayClock::now()) / std::chrono::nanoseconds{1}, 0)};
      ::ppoll(waits.data(), waits.size(), &time, nullptr);
      for (std::size_t index = 0; index < streams_.size(); ++index) {
        if (waits[1 + 2 * index].revents != 0) take(streams_[index]);
      }
      if (waits[0].revents != 0) accept_one();
    }
  }

 private:
  static constexpr std::size_t block_size = 256 << 10;
  static constexpr std::chrono::milliseconds longest_queue{10};

  struct Packet {
    std::vector<std::byte> block;
    std::size_t begin;
    std::size_t end;
    RelayClock::time_point due;
  };
  struct Stream {
    int from;
    int to;
    std::size_t direction;
    std::deque<Packet> packets{};
    bool has_ended = false;
  };

  void accept_one() {
    const int near = ::accept(listener_, nullptr, nullptr), far = dial_loopback(to_port_), on = 1;
    for (const int socket : {near, far}) ::setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    streams_.push_back({near, far, 0});
    streams_.push_back({far, near, 1});
  }

  void take(Stream& stream) {
    if (spare_.empty()) spare_.emplace_back(block_size);
    std::vector<std::byte>& block = spare_.back();
    const ssize_t count = ::recv(stream.from, block.data(), block_size, MSG_DONTWAIT);
    stream.has_ended = count == 0 || (count < 0 && errno != EAGAIN);
    if (count <= 0) return;
    const auto size = static_cast<std::size_t>(count);
    RelayClock::time_point& busy_until = busy_until_.at(stream.direction);
    busy_until = std::max(busy_until, RelayClock::now()) +
                 std::chrono::nanoseconds{static_cast<long>(1e9 * static_cast<double>(size) / bytes_per_second_)};
    Packet& packet = stream.packets.emplace_back(Packet{{}, 0, size, busy_until + relay_round_trip / 2});
    if (size < block_size / 16) return packet.block.assign(block.begin(), block.begin() + count);
    packet.block = std::move(block);
    spare_.pop_back();
  }

  /// Says whether the receiver's socket is full.
  bool deliver(Stream& stream) {
    while (!stream.packets.empty() && stream.packets.front().due <= RelayClock::now()) {
      Packet& packet = stream.packets.front();
      const std::size_t left = packet.end - packet.begin;
      const ssize_t count = ::send(stream.to, &packet.block[packet.begin], left, MSG_DONTWAIT | MSG_NOSIGNAL);
      if (count < 0 && errno == EAGAIN) return true;
      packet.begin += count < 0 ? left : static_cast<std::size_t>(count);
      if (packet.begin != packet.end) return true;
      if (packet.block.size() == block_size) spare_.push_back(std::move(packet.block));
      stream.packets.pop_front();
    }
    return false;
  }

  int listener_;
  std::uint16_t to_port_;
  double bytes_per_second_;
  std::deque<Stream> streams_;
  std::array<RelayClock::time_point, 2> busy_until_{};
  std::vector<std::vector<std::byte>> spare_;
};

}  // namespace

std::uint16_t start_relay(std::uint16_t to_port, double bytes_per_second) {
  const int listener = listen_on_loopback();
  std::thread{[=] { Relay{listener, to_port, bytes_per_second}.run(); }}.detach();
  return port_of(listener);
}

int listen_on_loopback() {
  const int socket = ::socket(AF_INET, SOCK_STREAM, 0);
  const sockaddr_in address = on_loopback(0);
  verify(::bind(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 && ::listen(socket, 16) == 0,
         "a listening socket");
  return socket;
}

std::uint16_t port_of(int socket) {
  sockaddr_in address{};
  socklen_t size = sizeof address;
  ::getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin_port);
}

int dial_loopback(std::uint16_t port) {
  const int socket = ::socket(AF_INET, SOCK_STREAM, 0);
  const sockaddr_in address = on_loopback(port);
  verify(::connect(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0, "a connection");
  return socket;
}

}  // namespace weft::bench
