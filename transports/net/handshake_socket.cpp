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

Error hung_up(int number) {
  return make_error(Errc::connection_refused, "the peer ended the connection during the handshake",
                    number != 0 ? ": " + system_message(number) : "");
}

}  // namespace

HandshakeSocket::HandshakeSocket(EventLoop& loop, Fd socket)
    : loop_(loop),
      socket_(std::move(socket)),
      watch_(std::in_place, loop, socket_.get(), Callback::to<&HandshakeSocket::on_ready>(this)) {}

Fd HandshakeSocket::release() {
  watch_.reset();
  return std::move(socket_);
}

void HandshakeSocket::send(const WireMessage& message) {
  const WireMessage outgoing = signer_ ? signer_->sign(message) : message;
  const Bytes bytes = outgoing.bytes();
  const ssize_t sent = ::send(socket(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  if (sent >= 0 && static_cast<std::size_t>(sent) == bytes.size()) return;
  failure_ = hung_up(sent < 0 ? errno : 0);
  failure_.raise();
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

bool HandshakeSocket::has_message() {
  const Result<bool> is_whole = attempt([&] { return read_message(); });
  if (!is_whole) return fail(is_whole.failure());
  if (!*is_whole) watch_->await_readable();
  return *is_whole;
}
// NOLINTEND(bugprone-unchecked-optional-access)

bool HandshakeSocket::read_message() {
  std::array<std::byte, 4 * kib> piece;
  while (message_.missing() != 0) {
    const ssize_t count = ::recv(socket(), piece.data(), std::min(piece.size(), message_.missing()), MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (count <= 0) hung_up(count < 0 ? errno : 0).raise();
    message_.append(std::span{piece}.first(static_cast<std::size_t>(count)));
  }
  if (signer_) message_ = signer_->verify(message_);
  return true;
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
