// Running active-message handlers.
#include "actors/message/active_messages.hpp"

#include "actors/message/inbox.hpp"
#include "actors/message/receive.hpp"
#include "engine/observe/log.hpp"
#include "engine/support/assert.hpp"

namespace weft::detail {

void ActiveMessages::set(std::uint16_t id, std::shared_ptr<const Handler> handler) {
  if (id >= handlers_.size()) handlers_.resize(id + 1U);
  replace_handler(handlers_[id], std::move(handler));
  for (auto& [key, waiting] : queues_) {
    if (key.second == id) waiting.serve_soon();
  }
}

[[gnu::noinline]] void ActiveMessages::log_throw(std::uint64_t id) const {
  log(config_, LogLevel::error, "the handler for active message ", id,
      " threw: ", Error::from_current_exception().message());
}

[[gnu::noinline]] bool ActiveMessages::has_waiting(const Inbox& source, std::uint64_t id) const {
  const auto found = queues_.find({&source, id});
  return found != queues_.end() && !found->second.is_clear();
}

void ActiveMessages::offer(InboundMessage& message) {
  HandlerQueue& waiting = queues_.try_emplace({&message.inbox, message.tag}, *this, message.inbox).first->second;
  waiting.queue.push_back(message.places.front());
  waiting.serve_soon();
}

void ActiveMessages::forget(const Inbox& source) {
  queues_.erase(queues_.lower_bound({&source, 0}), queues_.upper_bound({&source, UINT16_MAX}));
}

void ActiveMessages::HandlerQueue::serve_soon() { source_.peer().loop().defer(soon_); }

void ActiveMessages::HandlerQueue::serve() {
  while (state_ == State::idle && !queue.empty() && owner_.has_handler(queue.front().message.tag)) {
    InboundMessage& message = pop_front(queue)->message;
    const Handler& handler = *owner_.handlers_[message.tag];
    if (handler.header) {
      // Receiving the claim may delete the message while the handler still looks at the header.
      const Block header{message.header()};
      const std::uint64_t id = message.tag;
      try {
        handler.header(header.bytes(), claim_for(message));
      } catch (...) {
        owner_.log_throw(id);
      }
    } else if (message.has_payload) {
      if (message.fetched.size() == 0) {
        owner_.run_metered(source_.peer(), message.tag, message.header(), message.payload());
      } else {  // It was counted when it landed.
        owner_.run(source_.peer(), message.tag, message.header(), message.payload());
      }
      source_.release(message, Receipt::Fate::received);
    } else if (Result<Block> room = source_.allocate_for(message)) {
      payload_ = std::move(*room);
      state_ = State::fetching;
      if (message.size != 0) watch_ = source_.peer().metrics().begin(OperationKind::active_receive, message.size);
      RendezvousReceive::start(message, HeldBytes{{payload_.data(), payload_.size(), nullptr}}, *this,
                               OperationKind::active_receive);
    } else {
      drop(message, room.failure(), source_.peer().metrics().of(OperationKind::active_receive));
    }
  }
}

/// Puts the message back at the front of the queue, where it is served like one that came whole.
void ActiveMessages::HandlerQueue::on_landed(InboundMessage& message, Protocol protocol, MetricsRow& row) {
  WEFT_ASSERT(state_ == State::fetching);
  state_ = State::idle;
  if (message.size != 0) row.succeed(std::exchange(watch_, {}), message.size);
  message.fetched = std::move(payload_);
  message.has_payload = true;
  source_.send_receipt(message, Receipt::Fate::received, protocol);
  queue.push_front(message.places.front());
  serve_soon();
}

void ActiveMessages::HandlerQueue::on_not_landed(InboundMessage& message, const Error& cause,
                                                 bool /*is_buffer_untouched*/, MetricsRow& row) {
  WEFT_ASSERT(state_ == State::fetching);
  state_ = State::idle;
  payload_ = {};
  drop(message, cause, row);
  serve_soon();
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
