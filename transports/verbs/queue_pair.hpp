// One reliable (RC) queue pair. It builds chains of work requests, and numbers them: requests complete in order, so one
// completion also covers all the requests before it.
#pragma once

#include <weft/metrics.hpp>

#include "transports/verbs/worker_resources.hpp"

namespace weft::detail::verbs {

struct Fault {
  std::string reason;
  /// False if only one request was at fault, so that a new queue pair on the same rail will work.
  bool is_rail_fault = true;
};

class QueuePair : Immovable {
 public:
  /// The poller makes these calls. `on_fault` may also come from inside any function, so it must only schedule work.
  class Owner {
   public:
    virtual void on_completed() = 0;
    virtual void on_fault() = 0;
    virtual void on_packet(Bytes /*packet*/) {}
    virtual void on_credits(std::uint32_t /*immediate*/, bool /*was_packet*/) {}

   protected:
    ~Owner() = default;
  };

  struct Setup {
    WorkerResources& resources;
    std::shared_ptr<Card> card;
    PathRecord path;
    std::uint32_t flow_label;
    RdmaMetrics& metrics;
  };

  /// 2 MiB of packets, which fills a link of 800 Gb/s for 20 us.
  static constexpr unsigned most_credits = 128;

  /// Throws if the card refuses. Only a queue pair that `takes_packets` has receives.
  QueuePair(const Setup& setup, Owner& owner, bool takes_packets);
  ~QueuePair();

  [[nodiscard]] std::uint32_t number() const noexcept { return address_.number; }
  [[nodiscard]] const QpAddress& address() const noexcept { return address_; }
  [[nodiscard]] const QpAddress& peer() const noexcept { return peer_; }
  [[nodiscard]] bool is_connected() const noexcept { return state_ == State::connected; }
  [[nodiscard]] CompletionQueue& queue() const noexcept { return *queue_; }
  /// Makes the queue pair ready to send and receive. Throws if the card refuses, or if the two cards do not match.
  void connect(const QpAddress& theirs);
  /// Posts receives for that many more credits, if they can be spared.
  bool add_receives(unsigned count);

  // Sending. The queue pairs of a completion queue share the storage for chains, so a chain has to be posted before
  // another queue pair begins one.
  [[nodiscard]] unsigned depth() const noexcept { return depth_; }
  /// How many more requests the chain may take.
  [[nodiscard]] unsigned room() const noexcept {
    return has_failed() ? 0 : std::min(depth_ - (posted_ - completed_), CompletionQueue::max_chain) - chained_;
  }
  [[nodiscard]] unsigned chained() const noexcept { return chained_; }
  [[nodiscard]] unsigned max_pieces() const noexcept { return max_pieces_; }
  [[nodiscard]] std::uint32_t max_inline() const noexcept { return max_inline_; }
  [[nodiscard]] std::uint64_t max_message() const noexcept { return std::min(address_.max_message, peer_.max_message); }
  ibv_send_wr& add(ibv_wr_opcode opcode) noexcept;
  /// Gives the last request its bytes, which are copied when the chain is posted.
  void add_inline(const std::byte* data, std::size_t size) noexcept;
  void add_piece(const ibv_sge& piece) noexcept { last().sg_list[last().num_sge++] = piece; }
  [[nodiscard]] ibv_send_wr& last() const noexcept { return queue_->requests[chained_ - 1]; }
  /// Posts the chain with one doorbell. Its last request is signalled if that is asked for, or overdue.
  void post_chain(bool is_signalled);
  /// Posts a write of no bytes. Its completion shows that the other end is there, and has had all that came before.
  void probe();

  /// The sequence number of the last request added, counting from 1.
  [[nodiscard]] std::uint32_t sequence() const noexcept { return posted_ + chained_; }
  [[nodiscard]] bool has_done(std::uint32_t sequence) const noexcept {
    return static_cast<std::int32_t>(succeeded_ - sequence) >= 0;
  }

  // Failing and stopping.
  /// Records the first fault, and notifies the owner.
  void fail(Fault fault);
  [[nodiscard]] bool has_failed() const noexcept { return state_ >= State::failed; }
  [[nodiscard]] const Fault& fault() const noexcept { return fault_; }
  /// The request that failed by its own fault, if one did.
  struct FailedRequest {
    std::uint32_t sequence;
    ibv_wc_status status;
  };
  [[nodiscard]] const std::optional<FailedRequest>& failed_request() const noexcept { return failed_request_; }
  /// Fails the queue pair if the card's asynchronous events have reported an error on it.
  void check_async_events();
  /// Moves the queue pair to the error state: it takes nothing more from the peer, and its requests are flushed.
  void stop();
  /// After `stop`: the card is done with all its requests and receives, or has had time enough.
  [[nodiscard]] bool is_drained() const noexcept;
  void disown() noexcept { owner_ = nullptr; }

 private:
  friend CompletionQueue;
  /// A queue pair only moves forward through these, and may skip any.
  enum class State : std::uint8_t { created, connected, failed, stopped };
  void on_send(const ibv_wc& completion);
  void deliver(const ibv_wc& completion, const Buffer& buffer);
  void post_again(Buffer& buffer);
  void return_credit_for(const ibv_wc& completion);

  Owner* owner_;
  RdmaMetrics& metrics_;
  PathRecord path_;
  CompletionQueue* queue_ = nullptr;
  QpAsyncState async_state_;
  Owned<ibv_qp> pair_;
  QpAddress address_;
  QpAddress peer_;
  std::uint32_t serial_ = 0;
  unsigned booked_ = 0;  // Entries of the completion queue.
  unsigned shared_receives_ = 0;
  BufferList own_receives_;

  unsigned depth_ = 0;
  unsigned max_pieces_ = 1;
  std::uint32_t max_inline_ = 0;
  unsigned chained_ = 0;
  // Sequence numbers: of the last request that was posted, signalled, completed, and completed without an error.
  std::uint32_t posted_ = 0;
  std::uint32_t signalled_ = 0;
  std::uint32_t completed_ = 0;
  std::uint32_t succeeded_ = 0;

  State state_ = State::created;
  Fault fault_;
  std::optional<FailedRequest> failed_request_;
  Clock::time_point stopped_at_;
};

}  // namespace weft::detail::verbs
