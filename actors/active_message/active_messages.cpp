// Running active-message handlers.
#include "actors/active_message/active_messages.hpp"

#include "actors/peer/peer.hpp"
#include "actors/tag/receive.hpp"
#include "actors/worker/worker_core.hpp"
#include "engine/log.hpp"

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

template <class Function>
void ActiveMessages::guarded(std::uint64_t id, Function function) {
  try {
    function();
  } catch (...) {
    log(worker_.config, LogLevel::error, "the handler for active message ", id,
        " threw: ", Error::from_current_exception().message());
  }
}

bool ActiveMessages::try_deliver(Peer& source, std::uint64_t id, Bytes header, Bytes payload) {
  if (!has_handler(id) || !handlers_[id]->whole) return false;
  if (!source.inbox.empty()) [[unlikely]] {
    const auto line = lines_.find({&source, id});
    if (line != lines_.end() && !line->second.is_clear()) return false;
  }
  guarded(id, [&] { handlers_[id]->whole(ActiveMessage{source.handle(), header, payload}); });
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
      owner_.guarded(arrival.tag, [&] { handler.header(header.bytes(), claim_for(arrival)); });
    } else if (arrival.has_payload) {
      owner_.guarded(arrival.tag,
                     [&] { handler.whole(ActiveMessage{arrival.peer.handle(), arrival.header(), arrival.payload()}); });
      arrival.peer.inbox.release(arrival, Receipt::Fate::received);
    } else if (Result<Block> room = owner_.worker_.allocate_for(arrival)) {
      payload_ = std::move(*room);
      is_landing_ = true;
      RendezvousReceive::start(arrival, HeldBytes{{payload_.data(), payload_.size(), nullptr}}, *this);
    } else {
      drop(arrival, room.failure());
    }
  }
}

/// From here on it is like a message that came whole.
void ActiveMessages::Line::on_landed(Arrival& arrival, Protocol protocol) {
  is_landing_ = false;
  arrival.fetched = std::move(payload_);
  arrival.has_payload = true;
  arrival.peer.inbox.send_receipt(arrival, Receipt::Fate::received, protocol);
  queue.push_front(arrival);
  serve_soon();
}

void ActiveMessages::Line::on_not_landed(Arrival& arrival, const Error& cause, bool /*is_buffer_untouched*/) {
  is_landing_ = false;
  payload_ = {};
  drop(arrival, cause);
  serve_soon();
}

/// The sender's future tells it so.
void ActiveMessages::Line::drop(Arrival& arrival, const Error& cause) {
  log(owner_.worker_.config, arrival.failure ? LogLevel::info : LogLevel::warning, "dropped active message ",
      arrival.tag, " from ", arrival.peer.name, ": ", cause.message());
  ++arrival.peer.tallies.errors;
  arrival.peer.inbox.release(
      arrival, code_of(cause) == Errc::limit_exceeded ? Receipt::Fate::too_large : Receipt::Fate::discarded);
}

}  // namespace weft::detail
