// Reading and writing handshake messages.
#include "transports/net/handshake_socket.hpp"

#include <poll.h>

#include <cerrno>

#include "engine/support/text.hpp"
#include "transports/net/sockets.hpp"

namespace weft::detail {
namespace {

bool is_ready(int fd, short event) {
  pollfd request{fd, event, 0};
  return ::poll(&request, 1, 0) > 0;
}

}  // namespace

HandshakeSocket::HandshakeSocket(EventLoop& loop, Fd socket)
    : loop_(loop),
      socket_(std::move(socket)),
      watch_(std::in_place, loop, socket_.get(), Callback::to<&HandshakeSocket::on_ready>(this)) {
  // Messages go out back to back, and Nagle's algorithm would delay the second.
  disable_nagle(socket_.get());
}

SecuredSocket HandshakeSocket::release() {
  watch_.reset();
  return {std::move(socket_), std::move(session_)};
}

void HandshakeSocket::send(const WireMessage& message) {
  if (state_ == State::secure) return session_->write(message.bytes());
  if (state_ != State::plain || !push(message.bytes()))
    Error{Errc::connection_refused, "the peer takes no more of the handshake"}.raise();
}

bool HandshakeSocket::has_hung_up() const noexcept { return is_ready(socket(), POLLRDHUP); }

bool HandshakeSocket::is_message_next() const noexcept {
  char first = 0;
  return ::recv(socket(), &first, 1, MSG_PEEK | MSG_DONTWAIT) == 1 && first == WireMessage::mark.front();
}

HandshakeSocket::Awaiter HandshakeSocket::secure(std::unique_ptr<TlsSession> session) {
  session_ = std::move(session);
  session_->attach(*this);
  state_ = State::securing;
  return {*this, &HandshakeSocket::is_secure};
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): nothing is awaited after `release`.
bool HandshakeSocket::is_connected() {
  if (is_ready(socket(), POLLOUT)) return fail(attempt([&] { check_connected(socket()); }).failure());
  watch_->await_writable();
  return false;
}

bool HandshakeSocket::is_readable() {
  if (is_ready(socket(), POLLIN)) return true;
  watch_->await_readable();
  return false;
}

bool HandshakeSocket::is_over(bool (HandshakeSocket::*step)()) {
  const Result<bool> is_done = attempt([&] { return (this->*step)(); });
  if (!is_done && session_) state_ = State::tls_failed;
  if (!is_done) return fail(is_done.failure());
  if (*is_done) return true;
  if (end_) {
    return fail(make_error(Errc::connection_refused, "the peer ended the connection during the handshake",
                           *end_ != 0 ? ": " + system_message(*end_) : ""));
  }
  watch_->await_readable();
  return false;
}
// NOLINTEND(bugprone-unchecked-optional-access)

bool HandshakeSocket::shake_hands() {
  if (session_->shake_hands()) state_ = State::secure;
  return state_ == State::secure;
}

bool HandshakeSocket::read_message() {
  std::array<std::byte, 4 * kib> piece;
  while (message_.missing() != 0) {
    const std::span room = std::span{piece}.first(std::min(piece.size(), message_.missing()));
    const std::size_t count = session_ ? session_->read(room) : pull(room);
    if (count == 0) return false;
    message_.append(room.first(count));
  }
  return true;
}

std::size_t HandshakeSocket::pull(std::span<std::byte> room) noexcept {
  const ssize_t count = ::recv(socket(), room.data(), room.size(), MSG_DONTWAIT);
  if (count > 0) return static_cast<std::size_t>(count);
  if (count == 0 || (errno != EAGAIN && errno != EINTR)) end_ = count == 0 ? 0 : errno;
  return 0;
}

bool HandshakeSocket::push(Bytes bytes) noexcept {
  const ssize_t sent = ::send(socket(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  // A peer that has hung up may have said why, which the next read finds.
  return sent < 0 ? errno == EPIPE || errno == ECONNRESET : static_cast<std::size_t>(sent) == bytes.size();
}

bool HandshakeSocket::fail(Error failure) {
  failure_ = std::move(failure);
  return true;
}

void HandshakeSocket::on_ready() {
  if (coroutine_ && (this->*is_done_)()) std::exchange(coroutine_, {}).resume();
}

void HandshakeSocket::on_deadline() {
  failure_ = make_error(Errc::timed_out, "no answer within its share of WEFT_CONNECT_TIMEOUT");
  if (coroutine_) std::exchange(coroutine_, {}).resume();
}

}  // namespace weft::detail
