// Reading and writing handshake messages.
#include "transports/net/conversation.hpp"

#include <poll.h>

#include <cerrno>

#include "engine/text.hpp"
#include "transports/net/sockets.hpp"

namespace weft::detail {
namespace {

constexpr std::array<char, 4> mark{'W', 'E', 'F', 'T'};

bool is_ready(int fd, short event) {
  pollfd request{fd, event, 0};
  return ::poll(&request, 1, 0) > 0;
}

Error hung_up(int number) {
  return make_error(Errc::connection_refused, "the peer ended the connection during the handshake",
                    number != 0 ? ": " + system_message(number) : "");
}

}  // namespace

Conversation::Conversation(EventLoop& loop, Fd socket)
    : loop_(loop),
      socket_(std::move(socket)),
      watch_(std::in_place, loop, socket_.get(), Callback::to<&Conversation::on_ready>(this)) {}

Fd Conversation::release() {
  watch_.reset();
  return std::move(socket_);
}

void Conversation::send(std::uint16_t type, Bytes body) {
  Buffer message{{mark, type, static_cast<std::uint16_t>(body.size())}, {}};
  put_bytes(message.body.data(), body);
  const std::size_t size = sizeof(Head) + body.size();
  const ssize_t sent = ::send(socket(), &message, size, MSG_NOSIGNAL | MSG_DONTWAIT);
  if (sent < 0 || static_cast<std::size_t>(sent) != size) hung_up(sent < 0 ? errno : 0).raise();
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): nothing is awaited after `release`.
bool Conversation::is_connected() {
  if (is_ready(socket(), POLLOUT)) return fail(attempt([&] { check_connected(socket()); }).failure());
  watch_->await_writable();
  return false;
}

bool Conversation::is_readable() {
  if (is_ready(socket(), POLLIN)) return true;
  watch_->await_readable();
  return false;
}

bool Conversation::has_message() {
  if (received_ == 0) buffer_ = {};
  for (;;) {
    const std::size_t compared = std::min(received_, mark.size());
    const bool has_head = received_ >= sizeof(Head);
    if (std::memcmp(buffer_.head.mark.data(), mark.data(), compared) != 0 ||
        (has_head && buffer_.head.size > buffer_.body.size())) {
      return fail(make_error(Errc::protocol_error, "whatever is at the other end does not speak Weft's protocol"));
    }
    const std::size_t wanted = sizeof(Head) + (has_head ? buffer_.head.size : 0);
    if (received_ == wanted) return true;
    const ssize_t count =
        ::recv(socket(), reinterpret_cast<std::byte*>(&buffer_) + received_, wanted - received_, MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) break;
    if (count <= 0) return fail(hung_up(count < 0 ? errno : 0));
    received_ += static_cast<std::size_t>(count);
  }
  watch_->await_readable();
  return false;
}
// NOLINTEND(bugprone-unchecked-optional-access)

bool Conversation::fail(Error failure) {
  failure_ = std::move(failure);
  return true;
}

void Conversation::on_ready() {
  if (routine_ && (this->*is_done_)()) std::exchange(routine_, {}).resume();
}

void Conversation::on_limit() {
  failure_ = make_error(Errc::timed_out, "no answer within its share of WEFT_CONNECT_TIMEOUT");
  if (routine_) std::exchange(routine_, {}).resume();
}

void Conversation::throw_out_of_turn() {
  make_error(Errc::protocol_error, "the peer sent a handshake message out of turn").raise();
}

}  // namespace weft::detail
