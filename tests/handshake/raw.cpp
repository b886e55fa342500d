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

/// Carries a session's bytes for as long as it lives.
struct BlockingWire final : detail::TlsSession::Wire {
  BlockingWire(const detail::Fd& over, detail::TlsSession* session) : socket(over.get()) {
    if (session != nullptr) session->attach(*this);
  }
  std::size_t pull(std::span<std::byte> room) noexcept override {
    return static_cast<std::size_t>(std::max<ssize_t>(::recv(socket, room.data(), room.size(), 0), 0));
  }
  bool push(detail::Bytes bytes) noexcept override {
    is_gone = ::send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL) != std::ssize(bytes);
    return true;
  }
  int socket;
  bool is_gone = false;
};

const detail::Authenticator& this_user() {
  static const detail::Config config = detail::resolve_config({});
  static const detail::Authenticator authenticator{config};
  return authenticator;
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
  const timeval limit{std::chrono::duration_cast<std::chrono::seconds>(patience).count(), 0};
  ::setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  detail::disable_nagle(socket_.get());
}

RawSocket& RawSocket::open() {
  detail::Authenticator::Request request = this_user().open();
  send(request.opening);
  const auto terms = receive().take<detail::Terms>();
  secure(this_user().follow(std::move(request), terms).session);
  return *this;
}

RawSocket& RawSocket::answer() {
  detail::Authenticator::Agreement agreement = this_user().answer(receive().take<detail::Opening>());
  send(agreement.terms);
  secure(std::move(agreement.session));
  return *this;
}

void RawSocket::secure(std::unique_ptr<detail::TlsSession> session) {
  BlockingWire wire{socket_, session.get()};
  if (!session->shake_hands()) throw std::runtime_error("the other end has closed");
  session_ = std::move(session);
}

std::size_t RawSocket::read_some(std::span<std::byte> room) const {
  if (!session_ || !session_->has_unread()) await_event(socket_, POLLIN);
  BlockingWire wire{socket_, session_.get()};
  return session_ ? session_->read(room) : wire.pull(room);
}

bool RawSocket::write(detail::Bytes bytes) const {
  BlockingWire wire{socket_, session_.get()};
  session_ ? session_->write(bytes) : static_cast<void>(wire.push(bytes));
  return !wire.is_gone;
}

WireMessage RawSocket::receive() const {
  WireMessage message;
  while (message.missing() != 0) {
    Bytes piece(message.missing());
    const std::size_t size = read_some(piece);
    if (size == 0) throw std::runtime_error("the other end has closed");
    message.append(std::span{piece}.first(size));
  }
  return message;
}

std::string RawSocket::rest() const {
  std::string all;
  std::array<char, 512> piece{};
  while (const std::size_t size = read_some(std::as_writable_bytes(std::span{piece}))) all.append(piece.data(), size);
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
