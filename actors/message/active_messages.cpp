// Running active-message handlers.
#include "actors/message/active_messages.hpp"

#include "actors/message/inbox.hpp"
#include "actors/message/receive.hpp"
#include "engine/observe/log.hpp"
#include "engine/support/assert.hpp"

namespace weft::detail {

void ActiveMessages::set(std::uint16_t id, std::shared_ptr<const Handler> handler) {
  if (id >= handlers_.size()) handlers_.resize(id + 1U);
  handler_count_ += (handler ? 1 : 0) - (handlers_[id] ? 1 : 0);
  replace_handler(handlers_[id], std::move(handler));
  for (auto at = queues_.lower_bound({id, 0}); at != queues_.end() && at->first.first == id; ++at)
    at->second.serve_soon();
}

void ActiveMessages::stop() {
  replace_handler(handlers_, {});
  for (auto& [key, waiting] : queues_) waiting.set_due(false);
}

[[gnu::noinline]] void ActiveMessages::log_throw(std::uint64_t id) const {
  log(config_, LogLevel::error, "the handler for active message ", id,
      " threw: ", Error::from_current_exception().message());
}

[[gnu::noinline]] bool ActiveMessages::has_waiting(const Inbox& source, std::uint64_t id) const {
  return queues_.contains(key_of(id, source));
}

void ActiveMessages::offer(InboundMessage& message) {
  const auto id = static_cast<std::uint16_t>(message.tag);
  HandlerQueue& waiting = queues_.try_emplace(key_of(id, message.inbox), *this, message.inbox, id).first->second;
  waiting.queue.push_back(message.places.back());
  waiting.serve_soon();
}

void ActiveMessages::remove(InboundMessage& message) noexcept {
  message.dequeue();
  HandlerQueue& waiting = queues_.find(key_of(message.tag, message.inbox))->second;
  waiting.serve_soon();
  waiting.end_if_empty();
}

void ActiveMessages::serve() {
  if (ready_.empty() || share_.is_waiting()) return;
  share_.begin();
  do {
    pop_front(ready_)->queue.serve();
  } while (share_.spend() && !ready_.empty());
}

void ActiveMessages::HandlerQueue::serve_soon() {
  if (!ready_.is_linked()) owner_.ready_.push_back(ready_);
  owner_.loop_.defer(owner_.serve_);
  if (owner_.has_handler(id_)) set_due(true);
}

void ActiveMessages::HandlerQueue::set_due(bool is_due) noexcept {
  if (std::exchange(is_due_, is_due) != is_due) source_.peer().on_handler_due(is_due);
}

void ActiveMessages::HandlerQueue::end_if_empty() noexcept {
  if (state_ != State::idle || !queue.empty()) return;
  unlink();
  pass_turn();
  set_due(false);
  owner_.queues_.erase(key_of(id_, source_));
}

void ActiveMessages::HandlerQueue::pass_turn() const {
  FetchTurn& turn = source_.fetch_turn;
  if (!turn.is_taken && !turn.waiting.empty()) turn.waiting.front().serve_soon();
}

void ActiveMessages::HandlerQueue::serve() {
  if (state_ != State::idle) return;
  state_ = State::serving;
  source_.peer().loop().or_break_down([&] {
    if (queue.empty() || !owner_.has_handler(id_)) return unlink();
    if (serve_first()) serve_soon();
  });
  if (state_ == State::serving) state_ = State::idle;
  pass_turn();
  if (state_ == State::idle && !ready_.is_linked() && !is_linked()) set_due(false);
  end_if_empty();
}

bool ActiveMessages::HandlerQueue::serve_first() {
  InboundMessage& message = queue.front().message;
  const Handler& handler = *owner_.handlers_[id_];
  if (handler.header) {
    // Receiving the claim may delete the message while the handler still looks at the header.
    const Block header{message.header()};
    queue.pop_front();
    try {
      handler.header(header.bytes(), claim_for(message));
    } catch (...) {
      owner_.log_throw(id_);
    }
    return true;
  }
  if (!message.has_payload) return fetch_first();
  queue.pop_front();
  if (message.fetched.size() == 0) {
    owner_.run_metered(source_.peer(), id_, message.header(), message.payload());
  } else {  // It was counted when it landed.
    owner_.run(source_.peer(), id_, message.header(), message.payload());
  }
  source_.release(message, Receipt::Fate::received);
  return true;
}

bool ActiveMessages::HandlerQueue::fetch_first() {
  FetchTurn& turn = source_.fetch_turn;
  if (!is_linked()) turn.waiting.push_back(*this);
  if (turn.is_taken || &turn.waiting.front() != this) return false;
  InboundMessage& message = queue.front().message;
  Result<Block> room = source_.allocate_for(message);
  if (!room) {
    drop(message, room.failure(), source_.peer().metrics().of(OperationKind::active_receive));
    return true;
  }
  payload_ = std::move(*room);
  PeerMetrics& metrics = source_.peer().metrics();
  if (message.size != 0) watch_ = metrics.begin(OperationKind::active_receive, message.size);
  if (metrics.wants_range(watch_)) metrics.start_range(OperationKind::active_receive, watch_, message.size);
  try {
    RendezvousReceive::start(message, HeldBytes{{payload_.data(), payload_.size(), nullptr}}, *this,
                             OperationKind::active_receive);
  } catch (const std::bad_alloc&) {
    source_.peer().loop().break_down();  // The end of the connection finds the message, here or in its rendezvous.
    if (message.receiving == nullptr) return false;
  }
  queue.pop_front();
  unlink();
  turn.is_taken = true;
  state_ = State::fetching;
  return false;
}

void ActiveMessages::HandlerQueue::end_fetch() {
  WEFT_ASSERT(state_ == State::fetching);
  state_ = State::idle;
  source_.fetch_turn.is_taken = false;
  serve_soon();  // That passes the turn on, once the payload has been handled.
}

/// Puts the message back at the front of the queue, where it is served like one that came whole.
void ActiveMessages::HandlerQueue::on_landed(InboundMessage& message, Protocol protocol, MetricsRow& row) {
  end_fetch();
  if (message.size != 0) row.succeed(std::exchange(watch_, {}), message.size);
  message.fetched = std::move(payload_);
  message.has_payload = true;
  source_.send_receipt(message, Receipt::Fate::received, protocol, row.route_id());
  queue.push_front(message.places.back());
}

void ActiveMessages::HandlerQueue::on_not_landed(InboundMessage& message, const Error& cause,
                                                 bool /*is_buffer_untouched*/, MetricsRow& row) {
  payload_ = {};
  drop(message, cause, row);
  end_fetch();
  end_if_empty();
}

/// Discards a message whose payload cannot be had. The receipt fails the sender's future.
void ActiveMessages::HandlerQueue::drop(InboundMessage& message, const Error& cause, MetricsRow& row) {
  log(owner_.config_, message.failure ? LogLevel::info : LogLevel::warning, "dropped active message ", message.tag,
      " from ", source_.peer().name, ": ", cause.message());
  ++source_.peer().metrics().errors;
  source_.peer().metrics().fail(OperationKind::active_receive, &row, std::exchange(watch_, {}), cause);
  source_.release(message,
                  code_of(cause) == Errc::limit_exceeded ? Receipt::Fate::too_large : Receipt::Fate::discarded);
}

}  // namespace weft::detail
