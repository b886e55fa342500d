// Gathering records into as few system calls as possible.
#include "transports/tcp/sender.hpp"

#include <array>
#include <optional>

namespace weft::detail::tcp {

Outgoing& Sender::enqueue(std::size_t head_size) {
  auto* record = new Outgoing;
  queue_.push_back(*record);
  ++queued_;
  record->head = Block{head_size};
  record->pieces.push_back({record->head.data(), head_size});
  return *record;
}

void Sender::add(const Record& record) {
  static constinit std::array<std::byte, probe_size> zeros{};
  Outgoing& outgoing = enqueue(sizeof record);
  put_bytes(outgoing.head.data(), bytes_of(record));
  if (record.padding() != 0) outgoing.pieces.push_back({zeros.data(), record.padding()});
}

void Sender::add(Chunk& chunk) {
  const bool is_write = chunk.direction == Direction::write;
  Outgoing& record = enqueue(sizeof(Record) + sizeof(Handle) + chunk.range.count * sizeof(Extent));
  const Record head{.type = is_write ? Record::Type::write : Record::Type::read,
                    .extents = static_cast<std::uint16_t>(chunk.range.count),
                    .size = static_cast<std::uint32_t>(chunk.range.bytes),
                    .number = chunk.tally};
  std::byte* at = put_bytes(put_bytes(record.head.data(), bytes_of(head)), bytes_of(chunk.key));
  if (is_write) record.pieces.reserve(1 + chunk.range.count);
  chunk.range.for_each([&](const Segment& segment) {
    at = put_bytes(at, bytes_of(Extent{segment.offset, segment.size}));
    if (is_write) record.pieces.push_back({segment.local, segment.size});
  });
  record.is_bulk = chunk.range.bytes > small_operation;
  record.chunk = &chunk;
  chunk.lane_mark = 1;
  chunk.lane_state = 0;
}

void Sender::add(const Handle& key, std::span<const iovec> payload, std::uint32_t bytes) {
  Outgoing& record = enqueue(sizeof(Record));
  put_bytes(record.head.data(), bytes_of(Record{.type = Record::Type::data, .size = bytes}));
  record.is_bulk = bytes > small_operation;
  record.key = key;
  record.pieces.reserve(payload.size() + 2);
  record.pieces.insert(record.pieces.end(), payload.begin(), payload.end());
  record.pieces.push_back({&record.trailer, sizeof record.trailer});
}

void Sender::detach(Chunk& chunk) {
  for (Outgoing& record : queue_) {
    if (record.chunk != &chunk) continue;
    if (record.is_begun) return replace_payload(record, true);
    // An empty write keeps its place among the answers.
    put_bytes(record.head.data(), bytes_of(Record{.type = Record::Type::write}));
    record.pieces.assign(1, {record.head.data(), sizeof(Record) + sizeof(Handle)});
    chunk.lane_state = emptied;
    return;
  }
}

void Sender::disown_chunks(bool goes_on) {
  queue_.remove_and_dispose_if([&](const Outgoing& record) { return !goes_on || !record.is_begun; },
                               std::default_delete<Outgoing>{});
  queued_ = queue_.size();
  if (queue_.empty() || std::exchange(queue_.front().chunk, nullptr) == nullptr) return;
  replace_payload(queue_.front(), true);
}

void Sender::replace_payload(Outgoing& record, bool keep_bytes) {
  const auto first = record.pieces.begin() + static_cast<std::ptrdiff_t>(std::max<std::size_t>(record.next, 1));
  const auto last = record.pieces.end() - (record.key ? 1 : 0);
  record.key = {};
  if (first >= last) return;
  std::size_t size = 0;
  for (auto piece = first; piece != last; ++piece) size += piece->iov_len;
  Block payload_copy{size};
  std::byte* at = payload_copy.data();
  for (auto piece = first; keep_bytes && piece != last; ++piece) {
    at = put_bytes(at, {static_cast<const std::byte*>(piece->iov_base), piece->iov_len});
  }
  if (!keep_bytes) {
    std::ranges::fill(payload_copy.bytes(), std::byte{});
    record.trailer.refusal = Refusal::gone;
  }
  *first = {payload_copy.data(), size};
  record.pieces.erase(first + 1, last);
  record.payload_copy = std::move(payload_copy);
}

Sender::Result Sender::flush(std::uint64_t budget) {
  if (!has_work()) return Result::idle;
  for (const std::uint64_t enough = bytes_sent_ + budget; has_work() && bytes_sent_ < enough;) {
    // The log goes ahead of this socket's own records, but cannot interrupt one.
    const bool is_mid_record = !queue_.empty() && queue_.front().is_begun;
    const Result result =
        has_log_bytes() && !is_mid_record ? send_log(enough - bytes_sent_) : send_records(enough - bytes_sent_);
    if (result != Result::drained) return result;
  }
  return Result::drained;
}

Sender::Result Sender::send_log(std::uint64_t budget) {
  gathered_.clear();
  log_->gather_unsent(gathered_, with_header_slack(budget));
  std::size_t sent = 0;
  const Result result = send_gathered(sent);
  log_->mark_sent(sent);
  return result;
}

Sender::Result Sender::send_records(std::uint64_t budget) {
  std::array<std::optional<KeyTable::Pin>, 8> pins;
  std::size_t pinned = 0;
  gathered_.clear();
  std::uint64_t room = with_header_slack(budget);
  for (Outgoing& record : queue_) {
    // Served memory is pinned for just this call, so a peer that does not read cannot hold up a revocation.
    if (record.key && !pins[pinned++].emplace(keys_, record.key, Access::read)) replace_payload(record, false);
    const std::size_t count = std::min(record.pieces.size() - record.next, max_iovecs - gathered_.size());
    const std::span pieces = std::span{record.pieces}.subspan(record.next, count);
    for (auto piece = pieces.begin(); piece != pieces.end() && room != 0; ++piece) {
      gathered_.push_back({piece->iov_base, std::min<std::size_t>(piece->iov_len, room)});
      room -= gathered_.back().iov_len;
    }
    // Stop at a copied payload, or a peer that does not read could have every waiting answer copied at once.
    if (record.payload_copy.size() != 0 || room == 0) break;
    if (pinned == pins.size() || gathered_.size() == max_iovecs || has_log_bytes()) break;
  }
  std::size_t sent = 0;
  const Result result = send_gathered(sent);
  retire(sent);
  return result;
}

/// A short write counts as `blocked`, which spares the call that would only confirm it.
Sender::Result Sender::send_gathered(std::size_t& sent) {
  std::size_t size = 0;
  for (const iovec& piece : gathered_) size += piece.iov_len;
  const Stream::Result written = stream_.write(gathered_);
  sent = written.bytes;
  bytes_sent_ += sent;
  if (sent == size) return Result::drained;
  return written.status == Stream::Status::ok || written.status == Stream::Status::would_block ? Result::blocked
                                                                                               : Result::failed;
}

void Sender::retire(std::size_t bytes) {
  while (bytes != 0) {
    Outgoing& record = queue_.front();
    record.is_begun = true;
    for (; record.next < record.pieces.size(); ++record.next) {
      iovec& piece = record.pieces[record.next];
      if (bytes < piece.iov_len) {
        advance({&piece, 1}, bytes);
        return;
      }
      bytes -= piece.iov_len;
    }
    if (record.chunk != nullptr) record.chunk->lane_mark = 0;
    --queued_;
    delete &record;
  }
}

}  // namespace weft::detail::tcp
