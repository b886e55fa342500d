// The sending half of one socket: its own records, and the lane's stream while it carries that.
#pragma once

#include "transports/api/chunk.hpp"
#include "transports/tcp/retransmit_log.hpp"

namespace weft::detail::tcp {

/// A record whose payload goes straight from the memory that it lies in.
struct Outgoing final : Link<Outgoing>, Pooled {
  Block head;
  PoolVector<iovec> pieces;  ///< The head, the payload, and for the answer to a read `trailer`.
  std::size_t next = 0;
  bool is_begun = false;
  Chunk* chunk = nullptr;  ///< The write that owns the payload, or
  Handle key;              ///< the key that it is served under.
  Record trailer{.type = Record::Type::done};
  Block payload_copy;  ///< Takes the payload's place if that has to be given back early: a record must be finished.
};

class Sender : Immovable {
 public:
  enum class Result : std::uint8_t { idle, drained, blocked, failed };

  Sender(int socket, KeyTable& keys) noexcept : socket_(socket), keys_(keys) {}
  ~Sender() { queue_.clear_and_dispose(std::default_delete<Outgoing>{}); }

  /// Takes the stream over, or with null gives it up.
  void set_log(RetransmitLog* log) noexcept { log_ = log; }
  void add(const Record& record);
  /// The request for a write or a read. Sets the chunk's `lane_mark` to 0 once all of it has been sent.
  void add(Chunk& chunk);
  /// The answer to a read: `bytes` in `payload`, which lie behind `key`.
  void add(const Handle& key, std::span<const iovec> payload, std::uint32_t bytes);
  /// Copies what is still to be sent of a write, so that its source is free.
  void detach(const Chunk& chunk);
  /// Lets go of every chunk. A record that was begun is finished from a copy if the socket `goes_on`.
  void disown_chunks(bool goes_on);

  /// Sends until there is nothing left, the socket is full, or it has had its share. `errno` says why it failed.
  Result flush(std::uint64_t budget);

  [[nodiscard]] bool has_work() const noexcept { return !queue_.empty() || (log_ != nullptr && log_->unsent() != 0); }
  [[nodiscard]] std::size_t queued() const noexcept { return queued_; }
  [[nodiscard]] std::uint64_t bytes_sent() const noexcept { return bytes_sent_; }

 private:
  Outgoing& enqueue(std::size_t head_size);
  ssize_t send_log();
  ssize_t send_records(std::uint64_t budget);
  ssize_t send_gathered();
  ssize_t send_plainly();
  void retire(std::size_t bytes);
  static void replace_payload(Outgoing& record, bool keep_bytes);

  int socket_;
  KeyTable& keys_;
  RetransmitLog* log_ = nullptr;
  List<Outgoing> queue_;
  std::size_t queued_ = 0;
  std::uint64_t bytes_sent_ = 0;
  PoolVector<iovec> gathered_;
  bool was_cut_short_ = false;
};

}  // namespace weft::detail::tcp
