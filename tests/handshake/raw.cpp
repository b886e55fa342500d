// The system calls behind raw.hpp.
#include "handshake/raw.hpp"

#include "transports/net/sockets.hpp"

#include <fcntl.h>
#include <poll.h>

#include <stdexcept>

namespace weft::test {
namespace {

detail::Address loopback(std::uint16_t port) { return detail::resolve({"127.0.0.1", port}).front(); }

void await_event(const detail::Fd& socket, short event) {
  pollfd request{socket.get(), event, 0};
  if (::poll(&request, 1, std::chrono::milliseconds{patience}.count()) != 1) throw std::runtime_error("nothing came");
}

/// 0 at the end.
std::size_t read_some(const detail::Fd& socket, void* room, std::size_t size) {
  await_event(socket, POLLIN);
  return static_cast<std::size_t>(std::max<ssize_t>(::recv(socket.get(), room, size, 0), 0));
}

::testing::AssertionResult reaches(const Worker& worker, std::uint64_t Metrics::* count, std::uint64_t expected) {
  if (comes_true([&] { return worker.metrics().*count >= expected; }) && worker.metrics().*count == expected)
    return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "the count is " << worker.metrics().*count;
}

}  // namespace

RawSocket::RawSocket(const Listener& listener) : RawSocket(detail::start_connect(loopback(listener.port()))) {}

RawSocket::RawSocket(detail::Fd socket) : socket_(std::move(socket)) {
  await_event(socket_, POLLOUT);
  ::fcntl(socket_.get(), F_SETFL, 0);
}

bool RawSocket::write(detail::Bytes bytes) const {
  return ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == static_cast<ssize_t>(bytes.size());
}

WireMessage RawSocket::receive() const {
  WireMessage message;
  while (message.missing() != 0) {
    Bytes piece(message.missing());
    const std::size_t size = read_some(socket_, piece.data(), piece.size());
    if (size == 0) throw std::runtime_error("the other end has closed");
    message.append(std::span{piece}.first(size));
  }
  return message;
}

std::string RawSocket::rest() const {
  std::string all;
  std::array<char, 512> piece{};
  while (const std::size_t size = read_some(socket_, piece.data(), piece.size())) all.append(piece.data(), size);
  return all;
}

RawListener::RawListener() : socket_(detail::listen_tcp(loopback(0))) {}

std::string RawListener::address() const { return detail::Address::local_of(socket_.get()).text(); }

RawSocket RawListener::accept() const {
  await_event(socket_, POLLIN);
  return RawSocket{detail::Fd{::accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC)}};
}

Server::Server(const Settings& settings) : side(settings, Mode::threaded), listener(side.worker.listen()) {
  side.context.on_log([this](auto /*level*/, std::string_view line) {
    const std::scoped_lock lock{mutex_};
    log_.append(line).append("\n");
  });
}

::testing::AssertionResult Server::has_dropped(std::uint64_t strays) const {
  return reaches(side.worker, &Metrics::strays_dropped, strays);
}

::testing::AssertionResult Server::has_refused(std::uint64_t connections) const {
  return reaches(side.worker, &Metrics::connections_refused, connections);
}

::testing::AssertionResult Server::has_logged(std::string_view words) const {
  const auto copy = [&] {
    const std::scoped_lock lock{mutex_};
    return log_;
  };
  if (comes_true([&] { return copy().find(words) != std::string::npos; })) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "the log is: " << copy();
}

::testing::AssertionResult Server::serves(const Settings& settings) const {
  const Side client{settings, Mode::threaded};
  const Result<Endpoint> near = wait(client.worker.connect(listener.address()));
  if (!near) return succeeds(near);
  const Endpoint far = must(listener.accept());
  ::testing::AssertionResult result = delivers(*near, side.worker);
  if (result) result = delivers(far, client.worker);
  return result ? succeeds(far.close()) : result;
}

}  // namespace weft::test
