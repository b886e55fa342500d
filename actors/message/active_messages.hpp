// A worker's active-message handlers, and the messages that wait for a handler or behind a large one.
#pragma once

#include <functional>
#include <map>

#include "actors/message/rendezvous_receive.hpp"

namespace weft::detail {

/// The old handler may be running, and what it captured may do anything when destroyed, so it goes later.
template <class Handler>
void replace_handler(Handler& handler, Handler next) {
  when_safe([old = std::exchange(handler, std::move(next))] {});
}

class ActiveMessages : Immovable {
  class HandlerQueue;

 public:
  /// A peer's large messages are fetched one at a time, whatever their ids, so that they take one payload's memory.
  struct FetchTurn {
    bool is_taken = false;
    List<HandlerQueue> waiting;
  };
  /// One of the two is set.
  struct Handler {
    std::function<void(const ActiveMessage&)> whole;
    std::function<void(std::span<const std::byte>, Claim)> header;
  };

  ActiveMessages(EventLoop& loop, const Config& config) noexcept : loop_(loop), config_(config) {}

  /// A null handler removes the present one.
  void set(std::uint16_t id, std::shared_ptr<const Handler> handler);
  [[nodiscard]] bool has_handler(std::uint64_t id) const noexcept { return id < handlers_.size() && handlers_[id]; }
  [[nodiscard]] bool has_handlers() const noexcept { return handler_count_ != 0; }

  /// Whether a whole message may go straight to `run_metered`, as far as its handler is concerned.
  [[nodiscard]] bool takes_whole(std::uint64_t id) const noexcept { return has_handler(id) && handlers_[id]->whole; }
  /// Whether earlier messages from this source wait for the same handler.
  [[nodiscard]] bool has_waiting(const Inbox& source, std::uint64_t id) const;
  [[gnu::always_inline]] void run_metered(PeerServices& sender, std::uint64_t id, Bytes header, Bytes payload) {
    MetricsRow& row = sender.metrics().immediate_row(OperationKind::active_receive);
    const Stopwatch watch = row.begin_in_call();
    run(sender, id, header, payload);
    row.succeed_in_call(watch, payload.size());
  }
  /// Queues a message for its handler.
  void offer(InboundMessage& message);
  /// Takes a message out of its queue.
  void remove(InboundMessage& message) noexcept;

  /// Lets go of the handlers.
  void stop();

 private:
  using Key = std::pair<std::uint64_t, std::uintptr_t>;
  static Key key_of(std::uint64_t id, const Inbox& source) noexcept {
    return {id, reinterpret_cast<std::uintptr_t>(&source)};
  }

  /// A queue's place among those that may have a message to handle.
  struct Ready : Link<Ready> {
    HandlerQueue& queue;
  };

  /// The messages from one peer with one id, which are handled in order. It exists only while there are any.
  class HandlerQueue final : public Link<HandlerQueue>, RendezvousReceive::Owner, Immovable {
   public:
    HandlerQueue(ActiveMessages& owner, Inbox& source, std::uint16_t id) noexcept
        : owner_(owner), source_(source), id_(id) {}
    /// It may be gone on return.
    void end_if_empty() noexcept;
    /// Handlers run only from the loop, where no protocol is half-way through a change.
    void serve_soon();
    /// Handles one message, if it can. The queue may be gone on return.
    void serve();
    /// While it has work for a handler, the end of its peer's connection is not announced.
    void set_due(bool is_due) noexcept;

    List<QueuePlace, InOrder> queue;

   private:
    /// While the payload of a large message is being fetched, the messages behind it wait.
    enum class State : std::uint8_t { idle, serving, fetching };

    /// False if the message has to wait for its payload.
    bool serve_first();
    bool fetch_first();
    void end_fetch();
    void pass_turn() const;
    void on_landed(InboundMessage& message, Protocol protocol, MetricsRow& row) override;
    void on_not_landed(InboundMessage& message, const Error& cause, bool is_buffer_untouched, MetricsRow& row) override;
    [[nodiscard]] bool has_pooled_buffer() const noexcept override { return true; }
    void drop(InboundMessage& message, const Error& cause, MetricsRow& row);

    ActiveMessages& owner_;
    Inbox& source_;
    std::uint16_t id_;
    State state_ = State::idle;
    bool is_due_ = false;
    Block payload_;
    Stopwatch watch_;  // Times the fetch.
    Ready ready_{{}, *this};
  };

  void serve();
  /// Runs the handler for a message that is here whole.
  [[gnu::always_inline]] void run(PeerServices& sender, std::uint64_t id, Bytes header, Bytes payload) {
    try {
      // Each span is copied in halves, as it was just stored, since one wide load would stall the processor.
      handlers_[id]->whole(
          ActiveMessage{sender.handle(), {header.data(), header.size()}, {payload.data(), payload.size()}});
    } catch (...) {
      log_throw(id);
    }
  }
  /// Logs the exception that is being handled.
  [[gnu::cold]] void log_throw(std::uint64_t id) const;

  EventLoop& loop_;
  const Config& config_;
  List<Ready> ready_;  // They take turns, a message at a time.
  Deferred serve_{Callback::to<&ActiveMessages::serve>(this)};
  TimeShare share_{loop_, &serve_};
  std::vector<std::shared_ptr<const Handler>> handlers_;
  std::ptrdiff_t handler_count_ = 0;
  std::map<Key, HandlerQueue, std::less<>, PoolAllocator<std::pair<const Key, HandlerQueue>>> queues_;
};

}  // namespace weft::detail
