// Running active-message handlers.
#include "actors/active_message/active_messages.hpp"

#include "actors/peer/peer.hpp"
#include "actors/tag/receive.hpp"
#include "actors/worker/worker_core.hpp"
#include "engine/observe/log.hpp"

namespace weft::detail {

void ActiveMessages::set(std::uint16_t id, std::shared_ptr<const Handler> handler) {
  if (id >= handlers_.size()) handlers_.resize(id + 1U);
  // The old one may be running, and what it captured may do anything when destroyed.
  when_safe([old = std::exchange(handlers_[id], std::move(handler))] {});
  for (auto& [key, line] : lines_) {
    if (key.second == id) line.serve_soon();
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

[[gnu::always_inline]] inline void ActiveMessages::run_tallied(Peer& source, std::uint64_t id, Bytes header,
                                                               Bytes payload) {
  TallyRow& row = source.tallies.usual(OperationKind::active_receive);
  const Stopwatch watch = row.is_due() ? row.begin_in_call() : Stopwatch{};
  run(source, id, header, payload);
  row.succeed_in_call(watch, payload.size());
}

[[gnu::flatten]] bool ActiveMessages::try_deliver(Peer& source, std::uint64_t id, Bytes header, Bytes payload) {
  if (!has_handler(id) || !handlers_[id]->whole) return false;
  if (!source.inbox.empty()) [[unlikely]] {
    const auto line = lines_.find({&source, id});
    if (line != lines_.end() && !line->second.is_clear()) return false;
  }
  run_tallied(source, id, header, payload);
  return true;
}

void ActiveMessages::offer(Arrival& arrival) {
  Line& line = lines_.try_emplace({&arrival.peer, arrival.tag}, *this).first->second;
  line.queue.push_back(arrival);
  line.serve_soon();
}

void ActiveMessages::forget(const Peer& peer) {
  lines_.erase(lines_.lower_bound({&peer, 0}), lines_.upper_bound({&peer, UINT16_MAX}));
}

void ActiveMessages::Line::serve_soon() { owner_.worker_.loop().defer(soon_); }

void ActiveMessages::Line::serve() {
  while (!is_landing_ && !queue.empty() && owner_.has_handler(queue.front().tag)) {
    Arrival& arrival = *pop_front(queue);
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
        owner_.run_tallied(arrival.peer, arrival.tag, arrival.header(), arrival.payload());
      } else {  // It was counted when it landed.
        owner_.run(arrival.peer, arrival.tag, arrival.header(), arrival.payload());
      }
      arrival.peer.inbox.release(arrival, Receipt::Fate::received);
    } else if (Result<Block> room = owner_.worker_.allocate_for(arrival)) {
      payload_ = std::move(*room);
      is_landing_ = true;
      if (arrival.size != 0) watch_ = arrival.peer.tallies.begin(OperationKind::active_receive, arrival.size);
      RendezvousReceive::start(arrival, HeldBytes{{payload_.data(), payload_.size(), nullptr}}, *this,
                               OperationKind::active_receive);
    } else {
      drop(arrival, room.failure(), arrival.peer.tallies.of(OperationKind::active_receive));
    }
  }
}

/// From here on it is like a message that came whole.
void ActiveMessages::Line::on_landed(Arrival& arrival, Protocol protocol, TallyRow& row) {
  is_landing_ = false;
  if (arrival.size != 0) row.succeed(std::exchange(watch_, {}), arrival.size);
  arrival.fetched = std::move(payload_);
  arrival.has_payload = true;
  arrival.peer.inbox.send_receipt(arrival, Receipt::Fate::received, protocol);
  queue.push_front(arrival);
  serve_soon();
}

void ActiveMessages::Line::on_not_landed(Arrival& arrival, const Error& cause, bool /*is_buffer_untouched*/,
                                         TallyRow& row) {
  is_landing_ = false;
  payload_ = {};
  drop(arrival, cause, row);
  serve_soon();
}

/// The sender's future tells it so.
void ActiveMessages::Line::drop(Arrival& arrival, const Error& cause, TallyRow& row) {
  log(owner_.worker_.config, arrival.failure ? LogLevel::info : LogLevel::warning, "dropped active message ",
      arrival.tag, " from ", arrival.peer.name, ": ", cause.message());
  ++arrival.peer.tallies.errors;
  arrival.peer.tallies.fail(OperationKind::active_receive, &row, std::exchange(watch_, {}), cause);
  arrival.peer.inbox.release(
      arrival, code_of(cause) == Errc::limit_exceeded ? Receipt::Fate::too_large : Receipt::Fate::discarded);
}

}  // namespace weft::detail
