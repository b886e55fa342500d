// The receiving half of one socket: it cuts the bytes into records, and reads payloads straight into their memory.
#pragma once

#include "transports/api/chunk.hpp"
#include "transports/api/untrusted.hpp"
#include "transports/net/stream.hpp"
#include "transports/tcp/record.hpp"

namespace weft::detail::tcp {

class Receiver : Immovable {
 public:
  class Handler {
   public:
    /// `body` is all that follows the head, except the payload of a write or of data: for those, call `start_payload`.
    /// Returns false to leave the rest for the next `receive`.
    virtual bool on_record(const Record& record, Bytes body) = 0;
    /// The payload is in place, or was thrown away.
    virtual void on_payload_end(const Record& record, Refusal refusal) = 0;

   protected:
    ~Handler() = default;
  };

  enum class Result : std::uint8_t { idle, worked, ended, failed, malformed };

  Receiver(Stream& stream, KeyTable& keys, Handler& handler) noexcept
      : stream_(stream), keys_(keys), handler_(handler) {}

  /// Reads once, or goes on through a long payload until about `budget` bytes have come.
  Result receive(std::uint64_t budget);
  /// Whether the handler has left records for the next `receive`.
  [[nodiscard]] bool is_behind() const noexcept { return is_behind_; }
  [[nodiscard]] bool has_bulk() const noexcept { return is_in_payload_ && payload_head_.size > small_operation; }
  /// The `errno` value behind `Result::failed`.
  [[nodiscard]] int error() const noexcept { return error_; }
  /// The reason for `Result::malformed`.
  [[nodiscard]] ProtocolViolation violation() const noexcept { return violation_; }

  /// Fill this with where the payload goes, and then call `start_payload`.
  PoolVector<iovec>& payload_destination() noexcept { return pieces_; }
  /// If there is a `key`, the memory is checked against it before each write. With a refusal, the payload is dropped.
  void start_payload(const Handle& key, Refusal refusal) noexcept;
  /// Throws the rest of the present payload away.
  void discard() noexcept { refusal_ = Refusal::gone; }

  /// Gives the buffer back if it is empty, so that an idle socket holds none.
  void release_buffer() noexcept;
  [[nodiscard]] std::uint64_t bytes_received() const noexcept { return bytes_received_; }

 private:
  Stream::Result read_stream(std::uint64_t budget);
  Result parse();
  void copy_buffered_payload();

  Stream& stream_;
  KeyTable& keys_;
  Handler& handler_;
  std::uint64_t bytes_received_ = 0;
  int error_ = 0;
  ProtocolViolation violation_ = nullptr;

  Block buffer_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::size_t missing_ = 0;    // The bytes that the record at `begin_` still lacks, once its head is known.
  bool expects_bulk_ = false;  // After a large payload little is read ahead, since it would have to be copied.
  bool is_behind_ = false;
  bool is_drained_ = false;  // The last read was short, so another would probably find nothing.

  // The payload that is arriving.
  Record payload_head_;
  bool is_in_payload_ = false;
  std::uint64_t left_ = 0;
  PoolVector<iovec> pieces_;
  std::span<iovec> rest_;
  Handle key_;
  Refusal refusal_ = Refusal::none;
};

}  // namespace weft::detail::tcp
