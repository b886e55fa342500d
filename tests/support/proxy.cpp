// The misbehaving forwarder: one thread polls every socket, and moves a bounded amount on each turn.
#include "support/proxy.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <limits>
#include <optional>
#include <system_error>

namespace weft::test {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t block_size = std::size_t{256} * 1024;
constexpr std::uint64_t unlimited = std::numeric_limits<std::uint64_t>::max();
constexpr int paced_turn_ms = 1;

int checked(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), std::string("proxy: ") + call);
  return result;
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

sockaddr_in loopback(std::uint16_t port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(port);
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  return address;
}

int listen_on_any_port() {
  const int socket = checked(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "socket");
  const sockaddr_in address = loopback(0);
  checked(::bind(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address), "bind");
  checked(::listen(socket, SOMAXCONN), "listen");
  return socket;
}

/// Gives -1 if nothing listens. On loopback the kernel answers at once, so this may block.
int dial(std::uint16_t port) {
  const int socket = checked(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
  const sockaddr_in address = loopback(port);
  if (::connect(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) return socket;
  ::close(socket);
  return -1;
}

void close_with_reset(int socket) {
  const linger at_once{.l_onoff = 1, .l_linger = 0};
  ::setsockopt(socket, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
  ::close(socket);
}

}  // namespace

/// One direction of a connection.
struct ProxyStream {
  int from = -1;
  int to = -1;
  std::vector<std::byte> buffer = {};
  std::size_t begin = 0;  // The bytes in [begin, end) are waiting.
  std::size_t end = 0;
  std::uint64_t delivered = 0;
  std::uint64_t fault_at = unlimited;
  Fault fault = Fault::reset;
  Clock::time_point next_turn = {};  // Under a rate limit, nothing is delivered before this.
  bool is_withheld = false;
  bool source_ended = false;
  bool end_passed_on = false;

  [[nodiscard]] std::size_t waiting() const { return end - begin; }
};

class Proxy::Connection {
 public:
  Connection(int connector, int listener)
      : streams_{ProxyStream{.from = connector, .to = listener}, ProxyStream{.from = listener, .to = connector}} {
    const int on = 1;
    for (const ProxyStream& stream : streams_) ::setsockopt(stream.to, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() { inject(Fault::reset); }

  [[nodiscard]] bool is_open() const { return !closed_ && !finishing_; }
  ProxyStream& stream(Direction direction) { return streams_[static_cast<std::size_t>(direction)]; }

  void inject(Fault fault) {
    if (closed_) return;
    if (fault == Fault::reset) {
      closed_ = true;
      for (const ProxyStream& stream : streams_) close_with_reset(stream.from);
    } else if (fault == Fault::finish) {
      // Closing a socket with unread bytes would send an RST, so both stay open, and are drained, until their ends
      // close.
      finishing_ = true;
      release();
      for (const ProxyStream& stream : streams_) ::shutdown(stream.to, SHUT_WR);
    } else {
      pause_ = fault;
    }
  }

  void release() {
    pause_.reset();
    bytes_per_second_ = unlimited;
    for (ProxyStream& stream : streams_) {
      stream.fault_at = unlimited;
      stream.is_withheld = false;
    }
  }

  void limit_rate(std::uint64_t bytes_per_second) { bytes_per_second_ = bytes_per_second; }

  void move_bytes() {
    for (ProxyStream& stream : streams_) {
      if (wants_input(stream)) take(stream);
      if (finishing_) stream.begin = stream.end = 0;
      if (!closed_ && !pause_ && !stream.is_withheld) deliver(stream);
    }
    if (!closed_ && streams_[0].end_passed_on && streams_[1].end_passed_on) {
      closed_ = true;
      for (const ProxyStream& stream : streams_) ::close(stream.from);
    }
  }

  /// Adds the sockets to wait for, and says whether the wait must also end with time.
  bool add_waits(std::vector<pollfd>& waits) const {
    bool paced = false;
    for (const ProxyStream& stream : streams_) {
      if (wants_input(stream)) waits.push_back({.fd = stream.from, .events = POLLIN, .revents = 0});
      if (closed_ || pause_ || stream.is_withheld || stream.waiting() == 0) continue;
      if (bytes_per_second_ == unlimited) {
        waits.push_back({.fd = stream.to, .events = POLLOUT, .revents = 0});
      } else {
        paced = true;
      }
    }
    return paced;
  }

 private:
  [[nodiscard]] bool wants_input(const ProxyStream& stream) const {
    return !closed_ && !stream.source_ended && (pause_ ? pause_ == Fault::hold : stream.waiting() == 0);
  }

  void take(ProxyStream& stream) {
    if (stream.waiting() == 0) stream.begin = stream.end = 0;
    stream.buffer.resize(std::max(stream.buffer.size(), stream.end + block_size));
    const ssize_t count = ::recv(stream.from, stream.buffer.data() + stream.end, block_size, MSG_DONTWAIT);
    if (count > 0) {
      stream.end += static_cast<std::size_t>(count);
    } else if (count == 0 || !would_block()) {
      // A reset is passed on as an ordinary end, behind the bytes that came before it.
      stream.source_ended = true;
    }
  }

  void deliver(ProxyStream& stream) {
    if (const std::uint64_t allowed = allowance(stream); allowed > 0) {
      const ssize_t count =
          ::send(stream.to, stream.buffer.data() + stream.begin, allowed, MSG_DONTWAIT | MSG_NOSIGNAL);
      if (count >= 0) {
        account(stream, static_cast<std::size_t>(count));
      } else if (!would_block()) {
        // That end is gone. What it had sent may still go the other way.
        stream.begin = stream.end;
      }
    }
    if (stream.delivered == stream.fault_at) {
      stream.fault_at = unlimited;
      inject(stream.fault);
    } else if (stream.source_ended && stream.waiting() == 0 && !stream.end_passed_on) {
      stream.end_passed_on = true;
      ::shutdown(stream.to, SHUT_WR);
    }
  }

  [[nodiscard]] std::uint64_t allowance(const ProxyStream& stream) const {
    const std::uint64_t allowed = std::min<std::uint64_t>(stream.waiting(), stream.fault_at - stream.delivered);
    if (bytes_per_second_ == unlimited) return allowed;
    // Ten milliseconds' worth at a time, so that a slow connection is never a silent one.
    return Clock::now() < stream.next_turn ? 0 : std::min(allowed, bytes_per_second_ / 100 + 1);
  }

  void account(ProxyStream& stream, std::size_t count) const {
    stream.begin += count;
    stream.delivered += count;
    stream.next_turn = Clock::now() + std::chrono::microseconds(count * 1'000'000 / bytes_per_second_);
  }

  std::array<ProxyStream, 2> streams_;
  std::optional<Fault> pause_;
  std::uint64_t bytes_per_second_ = unlimited;
  bool finishing_ = false;
  bool closed_ = false;
};

Proxy::Proxy(std::uint16_t listener_port)
    : listener_port_(listener_port),
      socket_(listen_on_any_port()),
      wake_event_(checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")),
      thread_([this] { run(); }) {}

Proxy::~Proxy() {
  {
    const std::lock_guard lock{mutex_};
    stopping_ = true;
  }
  wake();
  thread_.join();
  ::close(socket_);
  ::close(wake_event_);
}

std::string Proxy::address() const {
  sockaddr_in address{};
  socklen_t size = sizeof address;
  checked(::getsockname(socket_, reinterpret_cast<sockaddr*>(&address), &size), "getsockname");
  return "127.0.0.1:" + std::to_string(ntohs(address.sin_port));
}

void Proxy::inject(std::size_t connection, Fault fault) {
  const std::lock_guard lock{mutex_};
  connections_.at(connection)->inject(fault);
  wake();
}

void Proxy::inject_after(std::size_t connection, Direction direction, std::uint64_t bytes, Fault fault) {
  const std::lock_guard lock{mutex_};
  ProxyStream& stream = connections_.at(connection)->stream(direction);
  stream.fault_at = stream.delivered + bytes;
  stream.fault = fault;
  wake();
}

void Proxy::withhold(std::size_t connection, Direction direction) {
  const std::lock_guard lock{mutex_};
  connections_.at(connection)->stream(direction).is_withheld = true;
}

void Proxy::release(std::size_t connection) {
  const std::lock_guard lock{mutex_};
  connections_.at(connection)->release();
  wake();
}

void Proxy::limit_rate(std::size_t connection, std::uint64_t bytes_per_second) {
  const std::lock_guard lock{mutex_};
  connections_.at(connection)->limit_rate(bytes_per_second);
  wake();
}

void Proxy::refuse(bool refusing) {
  const std::lock_guard lock{mutex_};
  refusing_ = refusing;
}

std::size_t Proxy::connections() const {
  const std::lock_guard lock{mutex_};
  return connections_.size();
}

std::size_t Proxy::refused() const {
  const std::lock_guard lock{mutex_};
  return refused_;
}

std::vector<std::size_t> Proxy::open_connections() const {
  const std::lock_guard lock{mutex_};
  std::vector<std::size_t> open;
  for (std::size_t i = 0; i < connections_.size(); ++i) {
    if (connections_[i]->is_open()) open.push_back(i);
  }
  return open;
}

bool Proxy::is_open(std::size_t connection) const {
  const std::lock_guard lock{mutex_};
  return connections_.at(connection)->is_open();
}

std::uint64_t Proxy::delivered(std::size_t connection, Direction direction) const {
  const std::lock_guard lock{mutex_};
  return connections_.at(connection)->stream(direction).delivered;
}

std::size_t Proxy::held(std::size_t connection, Direction direction) const {
  const std::lock_guard lock{mutex_};
  return connections_.at(connection)->stream(direction).waiting();
}

void Proxy::run() {
  std::vector<pollfd> waits;
  std::unique_lock lock{mutex_};
  while (!stopping_) {
    eventfd_t wakes = 0;
    ::eventfd_read(wake_event_, &wakes);
    accept_all();
    waits = {{.fd = wake_event_, .events = POLLIN, .revents = 0}, {.fd = socket_, .events = POLLIN, .revents = 0}};
    bool paced = false;
    for (const auto& connection : connections_) {
      connection->move_bytes();
      paced |= connection->add_waits(waits);
    }
    lock.unlock();
    ::poll(waits.data(), waits.size(), paced ? paced_turn_ms : -1);
    lock.lock();
  }
}

void Proxy::accept_all() {
  for (int connector = 0; (connector = ::accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
    if (const int listener = refusing_ ? -1 : dial(listener_port_); listener >= 0) {
      connections_.push_back(std::make_unique<Connection>(connector, listener));
    } else {
      close_with_reset(connector);
      ++refused_;
    }
  }
}

void Proxy::wake() const { ::eventfd_write(wake_event_, 1); }

}  // namespace weft::test
