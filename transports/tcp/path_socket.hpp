// One socket of a tcp lane, as a poller: it runs this end's chunks, and serves the peer's after checking their keys.
#pragma once

#include "engine/runtime/time_share.hpp"
#include "transports/api/environment.hpp"
#include "transports/api/lane.hpp"
#include "transports/api/untrusted.hpp"
#include "transports/net/handshake_socket.hpp"
#include "transports/tcp/receiver.hpp"
#include "transports/tcp/sender.hpp"

namespace weft::detail::tcp {

class PathSocket final : Poller, Receiver::Handler {
 public:
  class Owner {
   public:
    /// A record of the lane's numbered sequence has come. Another socket may have delivered it before.
    virtual void on_numbered(const Record& record, Bytes body) = 0;
    /// The peer has received `count` numbered records.
    virtual void on_acknowledged(std::uint32_t count) = 0;
    /// A batch of records has been handled, or some were sent.
    virtual void on_progress() = 0;
    virtual void on_chunk(Chunk& chunk, ChunkStatus status) = 0;
    /// As in `LaneSink`.
    virtual void on_landed(std::uint32_t tally, std::uint64_t bytes) = 0;
    /// This socket has a `failure`, and does nothing more, or it has become proven. It must not be destroyed inside
    /// the call.
    virtual void on_socket_change() = 0;
    /// Returns how many numbered records have come, which the socket is about to tell the peer.
    virtual std::uint32_t acknowledge() = 0;

   protected:
    ~Owner() = default;
  };

  PathSocket(const Environment& environment, SecuredSocket link, Owner& owner);

  using Poller::activate;
  /// Reads and writes what it can in one slice of time, and says whether that was anything.
  bool step();
  /// Sends what it can now.
  void flush();
  /// Sends at the end of the turn.
  void flush_soon() { loop().defer(flush_soon_); }

  void set_log(RetransmitLog* log) noexcept { sender_.set_log(log); }
  void add(const Record& record);
  /// Answers a ping, and acknowledges the numbered records that have come.
  void pong();
  /// A switch with too small an MTU passes the handshake and drops the data. So this makes the socket unproven until
  /// full-size packets have gone both ways.
  void probe();
  void post(Chunk& chunk);
  void abandon(Chunk& chunk);
  /// Takes all unfinished chunks away, and touches their memory no more. From then on the socket only sends, and
  /// discards its input.
  void release_chunks(List<Chunk>& into);
  void fail(Error failure) { end(State::failed, std::move(failure)); }
  /// Like `fail`, for when the network has gone quiet and nothing says that the peer has closed its end.
  void fail_for_silence(Error failure) { end(State::silent, std::move(failure)); }

  [[nodiscard]] SocketHealth health() const noexcept { return stream_->health(); }
  [[nodiscard]] const Error& failure() const noexcept { return failure_; }
  [[nodiscard]] bool has_gone_silent() const noexcept { return state_ == State::silent; }
  [[nodiscard]] bool is_proven() const noexcept { return is_proven_; }
  /// Whether records that have arrived wait for a later turn. Nothing more is read until they are handled.
  [[nodiscard]] bool is_behind() const noexcept { return receiver_.is_behind(); }
  [[nodiscard]] bool is_blocked() const noexcept { return is_blocked_; }
  [[nodiscard]] bool has_unsent() const noexcept { return sender_.has_work(); }
  [[nodiscard]] std::size_t held() const noexcept { return stream_->held(); }
  /// Whether several chunks are unanswered.
  [[nodiscard]] bool is_busy() const noexcept { return !chunks_.empty() && &chunks_.front() != &chunks_.back(); }
  [[nodiscard]] bool has_chunks() const noexcept { return !chunks_.empty(); }
  /// Counts the pongs and completions received. Unlike other traffic, they prove that the peer reads this socket.
  [[nodiscard]] std::uint64_t answers() const noexcept { return answers_; }
  [[nodiscard]] std::uint64_t bytes_sent() const noexcept { return sender_.bytes_sent(); }
  [[nodiscard]] std::uint64_t bytes_received() const noexcept { return receiver_.bytes_received(); }

 private:
  /// open -> draining, and either of them -> failed or silent.
  enum class State : std::uint8_t { open, draining, failed, silent };
  /// How far the data of the oldest chunk has come, if that chunk is a read.
  enum class ReadData : std::uint8_t { awaited, arriving, arrived };

  [[nodiscard]] bool is_alive() const noexcept { return state_ <= State::draining; }
  void end(State state, Error failure);
  Receiver::Result discard_input();
  /// What the socket may move each way in a turn.
  [[nodiscard]] std::uint64_t budget() const noexcept { return loop().is_hurried() ? 40 * kib : mib; }
  bool poll() override { return (share_.is_waiting() && is_alive()) || step(); }
  void show_life();
  WakeUp arm() override;
  void on_ready();
  void flush_and_notify();
  bool on_record(const Record& record, Bytes body) override;
  void on_payload_end(const Record& record, Refusal refusal) override;
  void serve(const Record& record, Bytes body);
  void receive_read_data(const Record& record);
  void complete_oldest(Refusal refusal);
  void fail_for_violation(ProtocolViolation violation) { fail(error_for(violation)); }

  std::unique_ptr<Stream> stream_;
  Owner& owner_;
  KeyTable& keys_;
  TimeShare share_{loop()};
  Clock::time_point shown_life_at_;
  Sender sender_;
  Receiver receiver_;
  List<Chunk> chunks_;  // In the order that the peer answers them.
  std::uint64_t answers_ = 0;
  State state_ = State::open;
  ReadData read_data_ = ReadData::awaited;
  bool is_amid_bulk_ = false;
  bool has_backlog_ = false;  // The last flush left records for a later poll.
  bool is_proven_ = true;
  bool is_blocked_ = false;   // The stream is full, and will call `on_ready` when it has room.
  bool was_holding_ = false;  // The stream has held bytes back since the owner last heard of progress.
  Error failure_;
  Deferred flush_soon_{Callback::to<&PathSocket::flush_and_notify>(this)};
};

}  // namespace weft::detail::tcp
