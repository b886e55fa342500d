// Reading records from a socket.
#include "transports/tcp/receiver.hpp"

#include <optional>

namespace weft::detail::tcp {
namespace {

constexpr std::size_t buffer_size = 512 * kib;
constexpr std::size_t most_per_read = 256 * kib;
constexpr std::size_t read_ahead_of_bulk = 2 * kib;

ProtocolViolation check_head(const Record& record) noexcept {
  static_assert(max_frame == 136 * kib && max_chunk == 64 * mib && max_iovecs == 1024);
  if (record.is_numbered()) return record.size <= max_frame ? nullptr : "sent a frame above the limit of 136 KiB";
  if (record.type > Record::Type::echo) return "sent an unknown kind of record";
  if (record.size > max_chunk) return "sent a chunk above the limit of 64 MiB";
  return record.extents <= max_iovecs ? nullptr : "sent a chunk of a list above the limit of 1024 elements";
}

/// The bytes between a record's head and its payload.
std::size_t body_size(const Record& record) noexcept {
  if (record.is_numbered()) return record.size;
  const bool is_request = record.type == Record::Type::write || record.type == Record::Type::read;
  return is_request ? sizeof(Handle) + record.extents * sizeof(Extent) : record.padding();
}

/// Reads into the first `room` bytes of `pieces`.
Stream::Result read_at_most(Stream& stream, std::span<iovec> pieces, std::uint64_t room) {
  std::size_t last = 0;
  for (; last + 1 < pieces.size() && pieces[last].iov_len < room; ++last) room -= pieces[last].iov_len;
  const std::size_t whole = std::exchange(pieces[last].iov_len, std::min<std::size_t>(pieces[last].iov_len, room));
  const Stream::Result result = stream.read(pieces.first(last + 1));
  pieces[last].iov_len = whole;
  return result;
}

}  // namespace

Receiver::Result Receiver::receive(std::uint64_t budget) {
  if (std::exchange(is_behind_, false)) return std::max(parse(), Result::worked);
  if (buffer_.size() == 0) buffer_ = Block{buffer_size};
  for (const std::uint64_t before = bytes_received_;;) {
    const Stream::Result read = read_stream(budget);
    if (read.status == Stream::Status::ended) return Result::ended;
    if (read.status == Stream::Status::would_block) return bytes_received_ != before ? Result::worked : Result::idle;
    if (read.status == Stream::Status::failed) {
      error_ = read.error;
      return Result::failed;
    }
    bytes_received_ += read.bytes;
    if (const Result result = parse(); result != Result::idle) return result;
    if (is_drained_ || !is_in_payload_ || bytes_received_ - before >= budget) return Result::worked;
  }
}

Stream::Result Receiver::read_stream(std::uint64_t budget) {
  if (begin_ == end_) begin_ = end_ = 0;
  if (buffer_size - end_ < std::max(missing_, most_per_read / 2)) {
    std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
    end_ -= std::exchange(begin_, 0);
  }
  std::optional<KeyTable::Pin> pin;
  // Served memory is pinned for just this call, so a writer that stalls cannot hold up a revocation.
  if (is_in_payload_ && refusal_ == Refusal::none && key_) refusal_ = pin.emplace(keys_, key_, Access::write).refusal();
  if (!is_in_payload_ || refusal_ != Refusal::none) {
    const std::size_t wanted = expects_bulk_ && !is_in_payload_ ? missing_ + read_ahead_of_bulk : most_per_read;
    const iovec room{buffer_.data() + end_, std::min({wanted, buffer_size - end_, with_header_slack(budget)})};
    const Stream::Result read = stream_.read({&room, 1});
    end_ += read.bytes;
    is_drained_ = read.bytes != room.iov_len;
    return read;
  }

  // The last piece is the buffer, for whatever follows the payload.
  pieces_.back() = {buffer_.data(), read_ahead_of_bulk};
  const Stream::Result read =
      read_at_most(stream_, {rest_.data(), std::min(rest_.size() + 1, max_iovecs)}, with_header_slack(budget));
  if (read.status != Stream::Status::ok) return read;
  const std::uint64_t landed = std::min<std::uint64_t>(read.bytes, left_);
  rest_ = advance(rest_, landed);
  left_ -= landed;
  end_ = read.bytes - landed;
  is_drained_ = left_ != 0;
  return read;
}

/// Hands the buffered records to the handler. Returns `idle` if they are used up and more may be read.
Receiver::Result Receiver::parse() {
  for (missing_ = 0;;) {
    if (is_in_payload_) {
      copy_buffered_payload();
      if (left_ != 0) return Result::idle;
      is_in_payload_ = false;
      pieces_.clear();
      handler_.on_payload_end(payload_head_, refusal_);
    }
    Bytes bytes{buffer_.data() + begin_, end_ - begin_};
    Record record;
    if (!take_front(bytes, record)) return Result::idle;
    if (const ProtocolViolation violation = check_head(record)) [[unlikely]] {
      violation_ = violation;
      return Result::malformed;
    }
    const std::size_t size = body_size(record);
    if (bytes.size() < size) {
      missing_ = size - bytes.size();
      return Result::idle;
    }
    begin_ += sizeof record + size;
    if (record.type == Record::Type::write || record.type == Record::Type::data) {
      payload_head_ = record;
      expects_bulk_ = record.size >= 16 * kib;
    } else if (record.type == Record::Type::frame) {
      expects_bulk_ = false;
    }
    if (handler_.on_record(record, bytes.first(size))) continue;
    is_behind_ = begin_ != end_;
    return Result::worked;
  }
}

void Receiver::start_payload(const Handle& key, Refusal refusal) noexcept {
  is_in_payload_ = true;
  left_ = payload_head_.size;
  key_ = key;
  refusal_ = refusal;
  pieces_.push_back({});
  rest_ = std::span{pieces_}.first(pieces_.size() - 1);
}

void Receiver::copy_buffered_payload() {
  std::size_t size = std::min<std::uint64_t>(left_, end_ - begin_);
  if (size == 0) return;
  const std::byte* from = buffer_.data() + begin_;
  begin_ += size;
  left_ -= size;
  std::optional<KeyTable::Pin> pin;
  if (refusal_ == Refusal::none && key_) refusal_ = pin.emplace(keys_, key_, Access::write).refusal();
  while (refusal_ == Refusal::none && size != 0) {
    const std::size_t part = std::min(size, rest_.front().iov_len);
    copy_bytes(rest_.front().iov_base, from, part);
    rest_ = advance(rest_, part);
    from += part;
    size -= part;
  }
}

void Receiver::release_buffer() noexcept {
  if (begin_ == end_) buffer_ = {};
}

}  // namespace weft::detail::tcp
