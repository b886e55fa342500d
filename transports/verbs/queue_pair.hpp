// One reliable (RC) queue pair. It builds chains of work requests, and numbers them: requests complete in order, so one
// completion also covers all the requests before it. One that has failed is never reset: a new one takes its place.
#pragma once

#include <weft/metrics.hpp>

#include "transports/verbs/worker_resources.hpp"

namespace weft::detail::verbs {

struct Fault {
  std::string reason;
  /// False if only one request was at fault, so that a new queue pair on the same rail will work.
  bool is_rail_fault = true;
  /// If only its large packets were lost: the `ibv_mtu` that the next one should try.
  std::uint8_t smaller_mtu = 0;
};

class RemoteMemory;

/// The lane, as its queue pairs and their manager see it.
class QpClient {
 public:
  virtual void on_violation(ProtocolViolation violation) = 0;
  virtual void on_chunk_done(Chunk& chunk, const RemoteMemory& target, ChunkStatus status) = 0;
  /// Queues a control message. One that is not urgent leaves with the next.
  virtual void tell_peer(ControlType type, const MarkCount& marks, bool is_urgent) = 0;
  /// Without an outcome the atomic was not applied, and may be posted on another queue pair.
  virtual void on_atomic(LaneAtomic& atomic, std::optional<LaneAtomic::Outcome> outcome, std::uint64_t before) = 0;
  /// The peer's card has refused an rkey of `target`.
  virtual void on_rkey_refused(const RemoteMemory& target) = 0;
  /// Queue pairs or rails have come or gone. None that has gone is in use any more.
  virtual void on_qps_changed() = 0;
  /// Called once after the manager's `close`, when every chunk and atomic has been handed back.
  virtual void on_qps_closed() = 0;

  LaneSink* sink = nullptr;
  RdmaMetrics metrics;
  bool is_holding_back = false;  ///< No credits go back to the peer.

 protected:
  ~QpClient() = default;
};

class QueuePair : Immovable {
 public:
  struct Setup {
    WorkerResources& resources;
    std::shared_ptr<Card> card;
    PathRecord path;
    QpId id;
    std::uint32_t flow_label;
    QpClient& client;
    Callback on_change;  ///< It has had its first answer, its proof or a fault. It must only schedule work.
    std::uint8_t mtu_limit = largest_mtu;
  };

  /// 2 MiB of packets, which fills a link of 800 Gb/s for 20 us.
  static constexpr unsigned most_credits = 128;

  virtual ~QueuePair();

  [[nodiscard]] const QpId& id() const noexcept { return id_; }
  [[nodiscard]] const QpAddress& address() const noexcept { return address_; }
  [[nodiscard]] CompletionQueue& queue() const noexcept { return *queue_; }
  /// Null unless it is the queue pair of a path, and connected.
  [[nodiscard]] Gate* gate() noexcept { return gate_ && state_ == State::connected ? &*gate_ : nullptr; }
  /// Makes the queue pair ready to send and receive. Throws if the card refuses, or if the two cards do not match.
  void connect(const QpAddress& theirs);
  /// Posts a write of no bytes. Its completion shows that the other end is there, and has had all that came before.
  void probe();
  /// Posts its first requests: a probe, and then a packet of the full MTU in each direction. A switch on the way may
  /// have a smaller MTU than the ports, and drops larger packets in silence.
  void prove();
  [[nodiscard]] bool is_proven() const noexcept { return has_done(proof_requests); }
  /// Once it is connected.
  [[nodiscard]] ibv_mtu mtu() const noexcept { return path_.mtu(std::min(address_.mtu, peer_.mtu)); }

  [[nodiscard]] bool has_done(std::uint32_t sequence) const noexcept {
    return static_cast<std::int32_t>(succeeded_ - sequence) >= 0;
  }

  // Failing and stopping.
  /// Records the first fault, and reports the change.
  void fail(Fault fault);
  [[nodiscard]] bool has_failed() const noexcept { return state_ >= State::failed; }
  [[nodiscard]] const Fault& fault() const noexcept { return fault_; }
  /// Fails the queue pair if the card's asynchronous events have reported an error on it.
  void check_async_events();
  /// Moves the queue pair to the error state: it takes nothing more from the peer, and its requests are flushed.
  void stop();
  /// After `stop`: the card is done with all its requests and receives, or has had time enough.
  [[nodiscard]] bool is_drained() const noexcept;
  /// Once it has drained: completes its work with `status`, and says whether that was all. Writes that have begun are
  /// kept until `is_closed_at_peer`, because until then they may still land.
  virtual bool give_back(bool /*is_closed_at_peer*/, ChunkStatus /*status*/) { return true; }

 protected:
  /// A queue pair only moves forward through these, and may skip any.
  enum class State : std::uint8_t { created, connected, failed, stopped };
  struct FailedRequest {
    std::uint32_t sequence;
    ibv_wc_status status;
  };

  /// Throws if the card refuses. Only the first queue pair of a rail, which carries packets, has receives.
  explicit QueuePair(const Setup& setup);

  virtual void on_completed() = 0;
  virtual void on_credits(std::uint32_t /*immediate*/, bool /*was_packet*/) {}
  /// A write with immediate has arrived at the gate, and its receive has been posted again.
  virtual void on_mark(std::uint32_t /*immediate*/) {}
  [[nodiscard]] const PathRecord& path() const noexcept { return path_; }
  /// Posts receives for that many more credits, if they can be spared.
  bool add_receives(unsigned count);

  // Sending. The queue pairs of a completion queue share the storage for chains, so a chain has to be posted before
  // another queue pair begins one.
  /// How many more requests the chain may take.
  [[nodiscard]] unsigned room() const noexcept {
    return has_failed() ? 0 : std::min(depth_ - (posted_ - completed_), CompletionQueue::max_chain) - chained_;
  }
  [[nodiscard]] std::uint64_t max_message() const noexcept { return std::min(address_.max_message, peer_.max_message); }
  ibv_send_wr& add(ibv_wr_opcode opcode) noexcept;
  /// Gives the last request its bytes, which are copied when the chain is posted.
  void add_inline(const std::byte* data, std::size_t size) noexcept;
  void add_piece(const ibv_sge& piece) noexcept { last().sg_list[last().num_sge++] = piece; }
  [[nodiscard]] ibv_send_wr& last() const noexcept { return queue_->requests[chained_ - 1]; }
  /// Posts the chain with one doorbell. Its last request is signalled if that is asked for, or overdue.
  void post_chain(bool is_signalled);
  /// The sequence number of the last request added, counting from 1.
  [[nodiscard]] std::uint32_t sequence() const noexcept { return posted_ + chained_; }

  EventLoop& loop_;
  QpClient* client_;  // Null once the completion queue has taken it over.
  State state_ = State::created;
  QpAddress peer_;
  unsigned depth_ = 0;
  unsigned max_pieces_ = 1;
  std::uint32_t max_inline_ = 0;
  unsigned chained_ = 0;
  std::optional<FailedRequest> failed_request_;  // The one that failed by its own fault.

 private:
  static constexpr unsigned proof_requests = 3;

  friend CompletionQueue;
  void advance_proof();
  void on_proof_late();
  void fail_for_mtu();
  void on_send(const ibv_wc& completion);
  void deliver(const ibv_wc& completion, const Buffer& buffer);
  void post_again(Buffer& buffer);
  void await_mark();
  void on_gate_receive(const ibv_wc& completion);

  const QpId id_;
  Callback on_change_;
  PathRecord path_;
  CompletionQueue* queue_ = nullptr;
  QpAsyncState async_state_;
  Owned<ibv_qp> pair_;
  ibv_qp_ex* wr_pair_ = nullptr;  // The same, if it takes the ibv_wr_ calls.
  std::optional<Gate> gate_;
  QpAddress address_;
  std::uint32_t serial_ = 0;
  unsigned booked_ = 0;  // Entries of the completion queue.
  unsigned shared_receives_ = 0;
  BufferList own_receives_;

  // Sequence numbers: of the last request that was posted, signalled, completed, and completed without an error.
  std::uint32_t posted_ = 0;
  std::uint32_t signalled_ = 0;
  std::uint32_t completed_ = 0;
  std::uint32_t succeeded_ = 0;

  bool is_proving_ = false;
  Timer proof_timer_{Callback::to<&QueuePair::on_proof_late>(this), Timer::Kind::quiet};
  Fault fault_;
  Clock::time_point stopped_at_;
};

}  // namespace weft::detail::verbs
