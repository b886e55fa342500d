// Running active-message handlers.
#include "actors/message/active_messages.hpp"

#include "actors/message/receive.hpp"
#include "actors/worker/peer.hpp"
#include "actors/worker/worker_core.hpp"
#include "engine/observe/log.hpp"

namespace weft::detail {

void ActiveMessages::set(std::uint16_t id, std::shared_ptr<const Handler> handler) {
  if (id >= handlers_.size()) handlers_.resize(id + 1U);
  // The old one may be running, and what it captured may do anything when destroyed.
  when_safe([old = std::exchange(handlers_[id], std::move(handler))] {});
  for (auto& [key, waiting] : queues_) {
    if (key.second == id) waiting.serve_soon();
  }
}

void ActiveMessages::stop() {
  when_safe([old = std::exchange(handlers_, {})] {});
}

[[gnu::noinline]] void ActiveMessages::log_throw(std::uint64_t id) const {
  log(worker_.config, LogLevel::error, "the handler for active message ", id,
      " threw: ", Error::from_current_exception().message());
}

[[gnu::always_inline]] inline void ActiveMessages::run(Peer& source, std::uint64_t id, Bytes header, Bytes payload) {
  try {
    // Word by word: copied whole, a span that the caller has just stored in halves stalls the processor.
    handlers_[id]->whole(
        ActiveMessage{source.handle(), {header.data(), header.size()}, {payload.data(), payload.size()}});
  } catch (...) {
    log_throw(id);
  }
}

[[gnu::always_inline]] inline void ActiveMessages::run_metered(Peer& source, std::uint64_t id, Bytes header,
                                                               Bytes payload) {
  MetricsRow& row = source.metrics.usual(OperationKind::active_receive);
  const Stopwatch watch = row.is_due() ? row.begin_in_call() : Stopwatch{};
  run(source, id, header, payload);
  row.succeed_in_call(watch, payload.size());
}

[[gnu::flatten]] bool ActiveMessages::try_deliver(Peer& source, std::uint64_t id, Bytes header, Bytes payload) {
  if (!has_handler(id) || !handlers_[id]->whole) return false;
  if (!source.inbox.empty()) [[unlikely]] {
    const auto waiting = queues_.find({&source, id});
    if (waiting != queues_.end() && !waiting->second.is_clear()) return false;
  }
  run_metered(source, id, header, payload);
  return true;
}

void ActiveMessages::offer(InboundMessage& arrival) {
  HandlerQueue& waiting = queues_.try_emplace({&arrival.peer, arrival.tag}, *this).first->second;
  waiting.queue.push_back(arrival);
  waiting.serve_soon();
}

void ActiveMessages::forget(const Peer& peer) {
  queues_.erase(queues_.lower_bound({&peer, 0}), queues_.upper_bound({&peer, UINT16_MAX}));
}

void ActiveMessages::HandlerQueue::serve_soon() { owner_.worker_.loop().defer(soon_); }

void ActiveMessages::HandlerQueue::serve() {
  while (!is_landing_ && !queue.empty() && owner_.has_handler(queue.front().tag)) {
    InboundMessage& arrival = *pop_front(queue);
    const Handler& handler = *owner_.handlers_[arrival.tag];
    if (handler.header) {
      // Receiving the claim may delete the arrival while the handler still looks at the header.
      const Block header{arrival.header()};
      const std::uint64_t id = arrival.tag;
      try {
        handler.header(header.bytes(), claim_for(arrival));
      } catch (...) {
        owner_.log_throw(id);
      }
    } else if (arrival.has_payload) {
      if (arrival.fetched.size() == 0) {
        owner_.run_metered(arrival.peer, arrival.tag, arrival.header(), arrival.payload());
      } else {  // It was counted when it landed.
        owner_.run(arrival.peer, arrival.tag, arrival.header(), arrival.payload());
      }
      arrival.peer.inbox.release(arrival, Receipt::Fate::received);
    } else if (Result<Block> room = owner_.worker_.allocate_for(arrival)) {
      payload_ = std::move(*room);
      is_landing_ = true;
      if (arrival.size != 0) watch_ = arrival.peer.metrics.begin(OperationKind::active_receive, arrival.size);
      RendezvousReceive::start(arrival, HeldBytes{{payload_.data(), payload_.size(), nullptr}}, *this,
                               OperationKind::active_receive);
    } else {
      drop(arrival, room.failure(), arrival.peer.metrics.of(OperationKind::active_receive));
    }
  }
}

/// From here on it is like a message that came whole.
void ActiveMessages::HandlerQueue::on_landed(InboundMessage& arrival, Protocol protocol, MetricsRow& row) {
  is_landing_ = false;
  if (arrival.size != 0) row.succeed(std::exchange(watch_, {}), arrival.size);
  arrival.fetched = std::move(payload_);
  arrival.has_payload = true;
  arrival.peer.inbox.send_receipt(arrival, Receipt::Fate::received, protocol);
  queue.push_front(arrival);
  serve_soon();
}

void ActiveMessages::HandlerQueue::on_not_landed(InboundMessage& arrival, const Error& cause,
                                                 bool /*is_buffer_untouched*/, MetricsRow& row) {
  is_landing_ = false;
  payload_ = {};
  drop(arrival, cause, row);
  serve_soon();
}

/// The sender's future tells it so.
void ActiveMessages::HandlerQueue::drop(InboundMessage& arrival, const Error& cause, MetricsRow& row) {
  log(owner_.worker_.config, arrival.failure ? LogLevel::info : LogLevel::warning, "dropped active message ",
      arrival.tag, " from ", arrival.peer.name, ": ", cause.message());
  ++arrival.peer.metrics.errors;
  arrival.peer.metrics.fail(OperationKind::active_receive, &row, std::exchange(watch_, {}), cause);
  arrival.peer.inbox.release(
      arrival, code_of(cause) == Errc::limit_exceeded ? Receipt::Fate::too_large : Receipt::Fate::discarded);
}

}  // namespace weft::detail
