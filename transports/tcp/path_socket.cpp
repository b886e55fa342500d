// What one socket does with each record.
#include "transports/tcp/path_socket.hpp"

#include <sys/socket.h>

#include <cerrno>

#include "engine/support/text.hpp"
#include "transports/net/sockets.hpp"
#include "transports/tcp/keep_alive.hpp"

namespace weft::detail::tcp {
namespace {
/// Far above what a peer that keeps to `path_depth` can cause.
constexpr std::size_t most_queued = std::size_t{64} * path_depth;
constexpr ProtocolViolation answers_unread = "goes on asking, and has left more answers unread than the limit";

}  // namespace

PathSocket::PathSocket(const Environment& environment, Fd socket, Owner& owner)
    : Poller(environment.loop),
      socket_(std::move(socket)),
      watch_(environment.loop, socket_.get(), Callback::to<&PathSocket::on_ready>(this)),
      owner_(owner),
      keys_(environment.domain.keys),
      sender_(socket_.get(), keys_),
      receiver_(socket_.get(), keys_, *this) {
  tune_socket(socket_.get(), keepalive_of(environment.config));
}

bool PathSocket::poll() {
  if (failure_) return false;
  loop().note_slow_poll();
  const std::uint64_t sent_before = bytes_sent();
  // A full socket is tried again when Asio says that it has room, not on every turn.
  if (!is_blocked_) flush();
  Receiver::Result result = Receiver::Result::idle;
  if (is_deaf_) {
    const Block waste{256 * kib};
    const ssize_t count = ::recv(fd(), waste.data(), waste.size(), MSG_DONTWAIT | MSG_TRUNC);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) result = Receiver::Result::ended;
  } else if (!failure_) {
    result = receiver_.receive(budget_.bytes());
  }
  if (result == Receiver::Result::ended) fail(make_error(Errc::peer_lost, "the other end closed the socket"));
  if (result == Receiver::Result::failed) {
    const int number = errno;
    const Error cause{Errc::peer_lost, system_message(number)};
    number == ECONNRESET || number == EPIPE ? fail(cause) : fail_for_silence(cause);
  }
  if (result == Receiver::Result::malformed) fail_for_violation(receiver_.violation());
  if (sender_.queued() != 0 || receiver_.is_in_payload()) {
    budget_.on_bulk_pending(owner_.small_messages());
  } else {
    budget_.on_idle();
  }
  if (result == Receiver::Result::idle && bytes_sent() == sent_before) return false;
  owner_.on_progress();
  return true;
}

void PathSocket::flush() {
  if (failure_) return;
  const Sender::Result result = sender_.flush(budget_.bytes());
  // A socket that cannot send may still hold what the peer sent last. Reading finds its end after that.
  is_blocked_ = result == Sender::Result::blocked || result == Sender::Result::failed;
  if (result == Sender::Result::blocked) watch_.await_writable();
  if (result == Sender::Result::failed) ::shutdown(fd(), SHUT_RD);
  if (result != Sender::Result::idle) activate();
}

void PathSocket::flush_and_notify() {
  if (!is_blocked_) flush();
  owner_.on_progress();
}

Poller::WakeUp PathSocket::arm() {
  receiver_.release_buffer();
  if (!failure_) watch_.await_readable();
  return WakeUp::certain;
}

void PathSocket::on_ready() {
  is_blocked_ = false;
  activate();
}

void PathSocket::fail(Error failure) {
  if (failure_) return;
  failure_ = std::move(failure);
  owner_.on_failure();
}

void PathSocket::fail_for_silence(Error failure) {
  has_gone_silent_ |= !failure_;
  fail(std::move(failure));
}

void PathSocket::fail_for_violation(ProtocolViolation violation) { fail(error_for(violation)); }

void PathSocket::add(const Record& record) {
  if (sender_.queued() > most_queued) return fail_for_violation(answers_unread);
  sender_.add(record);
  flush_soon();
}

void PathSocket::pong() { add({.type = Record::Type::pong, .acknowledged = owner_.acknowledge()}); }

void PathSocket::post(Chunk& chunk) {
  chunks_.push_back(chunk);
  sender_.add(chunk);
  flush_soon();
}

void PathSocket::abandon(Chunk& chunk) {
  if (chunk.direction == Direction::write) sender_.detach(chunk);
  if (is_landing_data_ && &chunks_.front() == &chunk) receiver_.discard();
}

void PathSocket::release_chunks(List<Chunk>& into) {
  sender_.disown_chunks(!failure_);
  into.splice(into.end(), chunks_);
  is_landing_data_ = false;
  is_deaf_ = true;
}

bool PathSocket::on_record(const Record& record, Bytes body) {
  switch (record.type) {
    case Record::Type::ping:
      if (!sender_.has_work()) pong();  // Anything else that is on its way answers as well.
      break;
    case Record::Type::pong:
      ++answers_;
      owner_.on_acknowledged(record.acknowledged);
      break;
    case Record::Type::write:
    case Record::Type::read:
      serve(record, body);
      break;
    case Record::Type::data:
      receive_read_data(record);
      break;
    case Record::Type::done:
      ++answers_;
      complete_oldest(record.refusal);
      break;
    default:
      owner_.on_numbered(record, body);
  }
  return !failure_ && !is_deaf_;
}

void PathSocket::serve(const Record& record, Bytes body) {
  const bool is_write = record.type == Record::Type::write;
  Handle key;
  static_cast<void>(take_front(body, key));  // The receiver has measured the body.
  if (sender_.queued() > most_queued) return fail_for_violation(answers_unread);
  const KeyTable::Pin pin{keys_, key, is_write ? Access::write : Access::read};
  Refusal refusal = pin.refusal();
  PoolVector<iovec>& pieces = receiver_.payload_destination();
  std::uint64_t total = 0;
  for (Extent extent{}; take_front(body, extent); total += extent.size) {
    if (extent.size == 0 || extent.size > max_chunk)
      return fail_for_violation("sent a list element that is empty, or larger than a chunk");
    if (refusal == Refusal::none && !pin->covers(extent.offset, extent.size)) refusal = Refusal::out_of_bounds;
    if (refusal == Refusal::none) pieces.push_back({pin->data + extent.offset, extent.size});
  }
  if (total != record.size) return fail_for_violation("sent a chunk whose elements do not add up to its size");
  if (is_write) return receiver_.start_payload(key, refusal);
  if (refusal == Refusal::none) {
    sender_.add(key, pieces, record.size);
    flush_soon();
  } else {
    add({.type = Record::Type::done, .refusal = refusal});
  }
  pieces.clear();
}

void PathSocket::receive_read_data(const Record& record) {
  if (chunks_.empty() || chunks_.front().direction != Direction::read || chunks_.front().range.bytes != record.size) {
    return fail_for_violation("sent data that no read has asked for");
  }
  const Chunk& chunk = chunks_.front();
  if (!chunk.is_abandoned) {
    PoolVector<iovec>& pieces = receiver_.payload_destination();
    chunk.range.for_each([&](const Segment& segment) { pieces.push_back({segment.local, segment.size}); });
  }
  is_landing_data_ = true;
  receiver_.start_payload({}, chunk.is_abandoned ? Refusal::gone : Refusal::none);
}

void PathSocket::on_payload_end(const Record& record, Refusal refusal) {
  if (record.type == Record::Type::write) return add({.type = Record::Type::done, .refusal = refusal});
  is_landing_data_ = false;
  has_data_landed_ = true;
}

void PathSocket::complete_oldest(Refusal refusal) {
  if (chunks_.empty() || chunks_.front().lane_mark != 0)
    return fail_for_violation("answered a chunk that was not sent");
  if (refusal > Refusal::failed) return fail_for_violation("sent an unknown kind of refusal");
  Chunk& chunk = chunks_.front();
  const bool has_data = std::exchange(has_data_landed_, false);
  if (refusal == Refusal::none && chunk.direction == Direction::read && !has_data)
    return fail_for_violation("answered a read without its data");
  chunks_.pop_front();
  chunk.refusal = refusal;
  owner_.on_chunk(chunk, refusal == Refusal::none ? ChunkStatus::done : ChunkStatus::refused);
}

}  // namespace weft::detail::tcp
