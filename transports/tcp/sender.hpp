// The sending half of one socket. It sends the socket's own records, and the lane's log of numbered records while this
// socket is the one that carries frames.
#pragma once

#include "transports/api/chunk.hpp"
#include "transports/net/stream.hpp"
#include "transports/tcp/retransmit_log.hpp"

namespace weft::detail::tcp {

/// A record whose payload goes straight from the memory that it lies in.
struct Outgoing final : Link<Outgoing>, Pooled {
  Block head;
  PoolVector<iovec> pieces;  ///< The head, the payload and, in the answer to a read, `trailer`.
  std::size_t next = 0;      ///< The first piece that is not yet sent in full.
  bool is_begun = false;
  bool is_bulk = false;
  Chunk* chunk = nullptr;  ///< For a write: the chunk that owns the payload.
  Handle key;              ///< For the answer to a read: the key that the payload lies behind.
  Record trailer{.type = Record::Type::done};
  /// Replaces the payload if its memory has to be given back early, since the peer expects the whole record.
  Block payload_copy;
};

class Sender : Immovable {
 public:
  enum class Result : std::uint8_t { idle, drained, blocked, failed };
  /// The `lane_state` of a write that is sent without its bytes.
  static constexpr std::uint8_t emptied = 1;

  Sender(Stream& stream, KeyTable& keys) noexcept : stream_(stream), keys_(keys) {}
  ~Sender() { queue_.clear_and_dispose(std::default_delete<Outgoing>{}); }

  /// Makes this socket send the log, or with null stop sending it.
  void set_log(RetransmitLog* log) noexcept { log_ = log; }
  void add(const Record& record);
  /// Queues the request for a write or a read. Sets the chunk's `lane_mark` to 0 once all of it has been sent.
  void add(Chunk& chunk);
  /// Queues the answer to a read: `bytes` in `payload`, which lie behind `key`.
  void add(const Handle& key, std::span<const iovec> payload, std::uint32_t bytes);
  /// Frees the source of a write. The rest of one that has begun is copied, and any other is `emptied`.
  void detach(Chunk& chunk);
  /// Drops every reference to a chunk. If the socket `goes_on`, a record that is partly sent is finished from a copy.
  void disown_chunks(bool goes_on);

  /// Sends until there is nothing left, the socket is full, or about `budget` bytes have gone.
  Result flush(std::uint64_t budget);

  [[nodiscard]] bool has_work() const noexcept { return !queue_.empty() || has_log_bytes(); }
  [[nodiscard]] bool has_bulk() const noexcept {
    return !queue_.empty() && (queue_.front().is_bulk || queue_.back().is_bulk);
  }
  [[nodiscard]] std::size_t queued() const noexcept { return queued_; }
  [[nodiscard]] std::uint64_t bytes_sent() const noexcept { return bytes_sent_; }

 private:
  Outgoing& enqueue(std::size_t head_size);
  [[nodiscard]] bool has_log_bytes() const noexcept { return log_ != nullptr && log_->unsent() != 0; }
  Result send_log(std::uint64_t budget);
  Result send_records(std::uint64_t budget);
  Result send_gathered(std::size_t& sent);
  void retire(std::size_t bytes);
  static void replace_payload(Outgoing& record, bool keep_bytes);

  Stream& stream_;
  KeyTable& keys_;
  RetransmitLog* log_ = nullptr;
  List<Outgoing> queue_;
  std::size_t queued_ = 0;
  std::uint64_t bytes_sent_ = 0;
  PoolVector<iovec> gathered_;
};

}  // namespace weft::detail::tcp
