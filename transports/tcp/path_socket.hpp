// One socket of a tcp lane, as a poller: it runs this end's chunks, and serves the peer's after checking their keys.
#pragma once

#include "transports/api/environment.hpp"
#include "transports/api/lane.hpp"
#include "transports/api/untrusted.hpp"
#include "transports/tcp/receiver.hpp"
#include "transports/tcp/sender.hpp"
#include "transports/tcp/turn_budget.hpp"

namespace weft::detail::tcp {

class PathSocket final : Poller, Receiver::Handler {
 public:
  class Owner {
   public:
    virtual void on_numbered(const Record& record, Bytes body) = 0;
    virtual void on_acknowledged(std::uint32_t count) = 0;
    /// As in `LaneSink`.
    [[nodiscard]] virtual std::uint64_t small_messages() const noexcept = 0;
    /// A batch of records has been handled, or some were sent.
    virtual void on_progress() = 0;
    virtual void on_chunk(Chunk& chunk, ChunkStatus status) = 0;
    /// This socket has a `failure`, and does nothing more. It must not be destroyed inside the call.
    virtual void on_failure() = 0;
    /// How many numbered records have come, for a pong.
    virtual std::uint32_t acknowledge() = 0;

   protected:
    ~Owner() = default;
  };

  PathSocket(const Environment& environment, Fd socket, Owner& owner);

  using Poller::activate;
  /// Reads and writes what it can.
  bool poll() override;
  /// Sends what it can now.
  void flush();
  /// Sends at the end of the turn.
  void flush_soon() { loop().defer(flush_soon_); }

  void set_log(RetransmitLog* log) noexcept { sender_.set_log(log); }
  void add(const Record& record);
  /// Tells the peer how far this end has come, in the stream and on this socket.
  void pong();
  void post(Chunk& chunk);
  void abandon(Chunk& chunk);
  /// Takes all unfinished chunks away, and touches their memory no more. From then on it only sends, and drops what
  /// comes.
  void release_chunks(List<Chunk>& into);
  void fail(Error failure);
  /// The same, where nothing says that the other end has closed.
  void fail_for_silence(Error failure);

  [[nodiscard]] int fd() const noexcept { return socket_.get(); }
  [[nodiscard]] const Error& failure() const noexcept { return failure_; }
  [[nodiscard]] bool has_gone_silent() const noexcept { return has_gone_silent_; }
  [[nodiscard]] bool is_blocked() const noexcept { return is_blocked_; }
  [[nodiscard]] bool has_unsent() const noexcept { return sender_.has_work(); }
  /// Whether several chunks are unanswered.
  [[nodiscard]] bool is_busy() const noexcept { return !chunks_.empty() && &chunks_.front() != &chunks_.back(); }
  [[nodiscard]] bool has_chunks() const noexcept { return !chunks_.empty(); }
  /// Counts the proofs that the peer reads, which a peer that only sends does not give.
  [[nodiscard]] std::uint64_t answers() const noexcept { return answers_; }
  [[nodiscard]] std::uint64_t bytes_sent() const noexcept { return sender_.bytes_sent(); }
  [[nodiscard]] std::uint64_t bytes_received() const noexcept { return receiver_.bytes_received(); }

 private:
  WakeUp arm() override;
  void on_ready();
  void flush_and_notify();
  bool on_record(const Record& record, Bytes body) override;
  void on_payload_end(const Record& record, Refusal refusal) override;
  void serve(const Record& record, Bytes body);
  void receive_read_data(const Record& record);
  void complete_oldest(Refusal refusal);
  void fail_for_violation(ProtocolViolation violation);

  Fd socket_;
  Watch watch_;
  Owner& owner_;
  KeyTable& keys_;
  TurnBudget budget_;
  Sender sender_;
  Receiver receiver_;
  List<Chunk> chunks_;  // In the order that the peer answers them.
  std::uint64_t answers_ = 0;
  bool is_landing_data_ = false;
  bool has_data_landed_ = false;
  bool is_blocked_ = false;
  bool is_deaf_ = false;
  bool has_gone_silent_ = false;
  Error failure_;
  Deferred flush_soon_{Callback::to<&PathSocket::flush_and_notify>(this)};
};

}  // namespace weft::detail::tcp
