// A worker's active-message handlers, and the messages that wait for a handler or behind a large one.
#pragma once

#include <weft/message.hpp>

#include <functional>
#include <map>

#include "actors/message/rendezvous_receive.hpp"

namespace weft::detail {

class WorkerCore;

class ActiveMessages : Immovable {
 public:
  /// One of the two is set.
  struct Handler {
    std::function<void(const ActiveMessage&)> whole;
    std::function<void(std::span<const std::byte>, Claim)> header;
  };

  explicit ActiveMessages(WorkerCore& worker) noexcept : worker_(worker) {}

  /// Null removes it.
  void set(std::uint16_t id, std::shared_ptr<const Handler> handler);
  [[nodiscard]] bool has_handler(std::uint64_t id) const noexcept { return id < handlers_.size() && handlers_[id]; }

  /// The fast path, for a whole message in the lane's memory. False if it has to become an `InboundMessage`.
  bool try_deliver(Peer& source, std::uint64_t id, Bytes header, Bytes payload);
  void offer(InboundMessage& arrival);

  /// For a peer that holds no more arrivals.
  void forget(const Peer& peer);
  /// Lets go of the handlers.
  void stop();

 private:
  /// The messages from one peer with one id, which are handled in order.
  class HandlerQueue final : RendezvousReceive::Owner, Immovable {
   public:
    explicit HandlerQueue(ActiveMessages& owner) noexcept : owner_(owner) {}
    [[nodiscard]] bool is_clear() const noexcept { return queue.empty() && !is_landing_; }
    /// Handlers run only from the loop, where no other actor is half-way through a change.
    void serve_soon();

    List<InboundMessage, InOrder> queue;

   private:
    void serve();
    void on_landed(InboundMessage& arrival, Protocol protocol, MetricsRow& row) override;
    void on_not_landed(InboundMessage& arrival, const Error& cause, bool is_buffer_untouched, MetricsRow& row) override;
    [[nodiscard]] bool has_pooled_buffer() const noexcept override { return true; }
    void drop(InboundMessage& arrival, const Error& cause, MetricsRow& row);

    ActiveMessages& owner_;
    bool is_landing_ = false;
    Block payload_;
    Stopwatch watch_;  // Of the landing.
    Deferred soon_{Callback::to<&HandlerQueue::serve>(this)};
  };

  /// Runs the handler for a message that is here whole.
  void run(Peer& source, std::uint64_t id, Bytes header, Bytes payload);
  void run_metered(Peer& source, std::uint64_t id, Bytes header, Bytes payload);
  /// From inside a `catch`.
  [[gnu::cold]] void log_throw(std::uint64_t id) const;

  WorkerCore& worker_;
  std::vector<std::shared_ptr<const Handler>> handlers_;
  std::map<std::pair<const Peer*, std::uint64_t>, HandlerQueue> queues_;
};

}  // namespace weft::detail
