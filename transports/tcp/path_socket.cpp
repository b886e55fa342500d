// What one socket does with each record.
#include "transports/tcp/path_socket.hpp"

#include <cerrno>

#include "engine/support/assert.hpp"
#include "engine/support/text.hpp"

namespace weft::detail::tcp {
namespace {
/// The most answers that may wait to be sent. A peer that keeps to `long_path_depth` causes far fewer.
constexpr std::size_t most_queued = std::size_t{4} * long_path_depth;
constexpr ProtocolViolation answers_unread = "goes on asking, and has left more answers unread than the limit";

std::unique_ptr<Stream> stream_over(EventLoop& loop, SecuredSocket link, Callback on_ready) {
  return link.session ? make_tls_stream(loop, std::move(link.socket), std::move(link.session), on_ready)
                      : make_socket_stream(loop, std::move(link.socket), on_ready);
}

}  // namespace

PathSocket::PathSocket(const Environment& environment, SecuredSocket link, Owner& owner)
    : Poller(environment.loop),
      stream_(stream_over(environment.loop, std::move(link), Callback::to<&PathSocket::on_ready>(this))),
      owner_(owner),
      keys_(environment.domain.keys),
      sender_(*stream_, keys_),
      receiver_(*stream_, keys_, *this) {}

bool PathSocket::step() {
  if (!is_alive()) return false;
  loop().note_slow_poll();
  share_.begin();
  const std::uint64_t sent_before = bytes_sent();
  // A full socket is tried again when it reports room, not on every turn.
  if (!is_blocked_) flush();
  const Receiver::Result result = state_ == State::open ? receiver_.receive(budget()) : discard_input();
  if (result == Receiver::Result::ended) fail(make_error(Errc::peer_lost, "the other end closed the socket"));
  if (result == Receiver::Result::failed) {
    const int number = receiver_.error();
    const Error cause{Errc::peer_lost,
                      number == EBADMSG ? "TLS found bytes that were changed on their way" : system_message(number)};
    number == ECONNRESET || number == EPIPE ? fail(cause) : fail_for_silence(cause);
  }
  if (result == Receiver::Result::malformed) fail_for_violation(receiver_.violation());
  const bool has_bulk = sender_.has_bulk() || receiver_.has_bulk();
  if (std::exchange(is_amid_bulk_, has_bulk) || has_bulk) loop().note_bulk(has_bulk);
  const bool has_let_go = was_holding_ && held() == 0;
  was_holding_ = held() != 0;
  if (result == Receiver::Result::idle && bytes_sent() == sent_before && !has_let_go) return false;
  if (receiver_.is_behind()) show_life();
  if (!share_.is_waiting() && share_.check() && has_bulk && loop().is_hurried()) share_.give_way();
  owner_.on_progress();
  return true;
}

/// The peer's pings wait behind its frames. With slow handlers, it would take this socket for dead.
void PathSocket::show_life() {
  const Clock::time_point now = Clock::now();
  if (now - shown_life_at_ < std::chrono::milliseconds{20} || state_ != State::open || sender_.has_work()) return;
  shown_life_at_ = now;
  pong();
}

Receiver::Result PathSocket::discard_input() {
  const Block waste{256 * kib};
  const iovec room{waste.data(), waste.size()};
  const Stream::Status status = stream_->read({&room, 1}).status;
  return status == Stream::Status::ok || status == Stream::Status::would_block ? Receiver::Result::idle
                                                                               : Receiver::Result::ended;
}

void PathSocket::flush() {
  if (!is_alive()) return;
  const Sender::Result result = sender_.flush(budget());
  has_backlog_ = sender_.queued() != 0;
  was_holding_ |= held() != 0;
  // A socket that cannot send may still hold what the peer sent last. It fails once reading has reached its end.
  is_blocked_ = result == Sender::Result::blocked || result == Sender::Result::failed;
  if (result == Sender::Result::blocked) stream_->await_writable();
  if (result == Sender::Result::failed) stream_->shut_down_reads();
  if (result != Sender::Result::idle) activate();
}

void PathSocket::flush_and_notify() {
  const bool has_had_its_turn = share_.is_waiting() && has_backlog_ && loop().is_hurried();
  if (!is_blocked_ && !has_had_its_turn) flush();
  owner_.on_progress();
}

Poller::WakeUp PathSocket::arm() {
  receiver_.release_buffer();
  if (is_alive()) stream_->await_readable();
  return WakeUp::certain;
}

void PathSocket::on_ready() {
  is_blocked_ = false;
  activate();
}

void PathSocket::end(State state, Error failure) {
  WEFT_ASSERT(failure);
  if (!is_alive()) return;  // The first cause is the one to report.
  state_ = state;
  failure_ = std::move(failure);
  owner_.on_socket_change();
}

void PathSocket::add(const Record& record) {
  if (sender_.queued() > most_queued) return fail_for_violation(answers_unread);
  sender_.add(record);
  flush_soon();
}

void PathSocket::pong() { add({.type = Record::Type::pong, .acknowledged = owner_.acknowledge()}); }

void PathSocket::probe() {
  if (std::exchange(is_proven_, false)) add({.type = Record::Type::probe});
}

void PathSocket::post(Chunk& chunk) {
  chunks_.push_back(chunk);
  sender_.add(chunk);
  flush_soon();
}

void PathSocket::abandon(Chunk& chunk) {
  if (chunk.direction == Direction::write) sender_.detach(chunk);
  if (read_data_ == ReadData::arriving && &chunks_.front() == &chunk) receiver_.discard();
}

void PathSocket::release_chunks(List<Chunk>& into) {
  sender_.disown_chunks(is_alive());
  into.splice(into.end(), chunks_);
  read_data_ = ReadData::awaited;
  if (state_ == State::open) state_ = State::draining;
}

bool PathSocket::on_record(const Record& record, Bytes body) {
  switch (record.type) {
    case Record::Type::ping:
      if (!sender_.has_work()) pong();  // Whatever else is about to be sent shows life just as well.
      break;
    case Record::Type::pong:
      ++answers_;
      owner_.on_acknowledged(record.acknowledged);
      break;
    case Record::Type::probe:
      add({.type = Record::Type::echo});
      break;
    case Record::Type::echo:
      ++answers_;
      if (!std::exchange(is_proven_, true)) owner_.on_socket_change();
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
      if (!share_.spend(body.size())) return false;
  }
  return state_ == State::open;
}

void PathSocket::serve(const Record& record, Bytes body) {
  const bool is_write = record.type == Record::Type::write;
  Handle key;
  static_cast<void>(take_front(body, key));  // The receiver has checked that the body is long enough.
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
  read_data_ = ReadData::arriving;
  receiver_.start_payload({}, chunk.is_abandoned ? Refusal::gone : Refusal::none);
}

void PathSocket::on_payload_end(const Record& record, Refusal refusal) {
  if (record.type == Record::Type::write) {
    add({.type = Record::Type::done, .refusal = refusal});
    if (record.number != 0 && refusal == Refusal::none) owner_.on_landed(record.number, record.size);
    return;
  }
  WEFT_ASSERT(read_data_ == ReadData::arriving);
  read_data_ = ReadData::arrived;
}

void PathSocket::complete_oldest(Refusal refusal) {
  if (chunks_.empty() || chunks_.front().lane_mark != 0)
    return fail_for_violation("answered a chunk that was not sent");
  if (refusal > Refusal::failed) return fail_for_violation("sent an unknown kind of refusal");
  Chunk& chunk = chunks_.front();
  const bool has_data = std::exchange(read_data_, ReadData::awaited) == ReadData::arrived;
  if (refusal == Refusal::none && chunk.direction == Direction::read && !has_data)
    return fail_for_violation("answered a read without its data");
  chunks_.pop_front();
  chunk.refusal = refusal;
  if (chunk.lane_state == Sender::emptied) return owner_.on_chunk(chunk, ChunkStatus::dropped);
  owner_.on_chunk(chunk, refusal == Refusal::none ? ChunkStatus::done : ChunkStatus::refused);
}

}  // namespace weft::detail::tcp
