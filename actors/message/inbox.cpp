// What happens to a message when it arrives, and when its sender gives it up.
#include "actors/message/inbox.hpp"

#include "engine/support/assert.hpp"

namespace weft::detail {
namespace {

/// After more unreceived messages than this, the tables that held them are given back.
constexpr std::uint64_t burst = 16'384;

std::uint32_t index_in(std::uint64_t send_id) noexcept { return static_cast<std::uint32_t>(send_id) - 1; }

}  // namespace

Inbox::Inbox(PeerServices& peer, FrameChannel& lane, TransferRouter& router, MessageDispatcher& dispatcher) noexcept
    : peer_(peer),
      lane_(lane),
      router_(router),
      dispatcher_(dispatcher),
      message_credit_{peer.config.max_unexpected, std::min<std::uint64_t>(peer.config.max_unexpected / 4, 4096)},
      byte_credit_{peer.config.eager_credit, peer.config.eager_credit / 8 + 1},
      note_credit_{note_credit(peer.config.eager_credit), note_credit(peer.config.eager_credit) / 8} {}

void Inbox::settle() {
  received_ = received();
  message_credit_.owed += std::exchange(delivered_.operations, 0);
  byte_credit_.owed += std::exchange(delivered_.bytes, 0);
  // Credit goes back in batches, but at once to a sender that has run out.
  const std::uint64_t most_owed = std::min(message_credit_.batch, message_credit_.limit - message_credit_.held);
  if (message_credit_.owed != 0 && (message_credit_.owed >= most_owed || byte_credit_.owed >= byte_credit_.batch ||
                                    note_credit_.owed >= note_credit_.batch)) {
    peer_.outbox().send(Credit{.messages = static_cast<std::uint32_t>(message_credit_.owed),
                               .bytes = byte_credit_.owed,
                               .note_bytes = note_credit_.owed,
                               .further_bytes = grow_byte_credit()});
    message_credit_.owed = byte_credit_.owed = note_credit_.owed = 0;
  }
  settle_at_ = {most_owed - message_credit_.owed, byte_credit_.batch - byte_credit_.owed};
}

std::uint64_t Inbox::grow_byte_credit() noexcept {
  const std::uint64_t round_trip_ns = peer_.outbox().capabilities().round_trip_ns;
  if (round_trip_ns == 0 || !peer_.config.may_grow_eager_credit) return 0;
  consumed_.count(byte_credit_.owed, rough_time_ns(), round_trip_ns);
  const std::uint64_t limit = std::max(std::min(2 * consumed_.bytes(), max_grown_credit), byte_credit_.limit);
  return limit - std::exchange(byte_credit_.limit, limit);
}

inline void Inbox::refund(Account& account, std::uint64_t bytes, std::size_t header_size) {
  message_credit_.held -= credits_for(header_size);
  account.held -= bytes;
  message_credit_.owed += credits_for(header_size);
  account.owed += bytes;
  settle();
}

inline ProtocolViolation Inbox::charge(Account& account, std::uint64_t bytes, std::size_t header_size) {
  if (delivered_.operations != 0) settle();
  message_credit_.held += credits_for(header_size);
  has_had_burst_ |= message_credit_.held > burst;
  account.held += bytes;
  if (message_credit_.spent() > message_credit_.limit)
    return "sent more unexpected messages than WEFT_MAX_UNEXPECTED allows";
  return account.spent() <= account.limit ? nullptr : "sent more unexpected payload than WEFT_EAGER_CREDIT allows";
}

ProtocolViolation Inbox::on(const EagerMessage& message) {
  const std::size_t size = message.payload().size();
  if (const ProtocolViolation violation = charge(byte_credit_, size, message.header_size)) return violation;
  offer(keep(message.space, message.tag, size, message.header_size, copy_out(message.body)));
  return nullptr;
}

ProtocolViolation Inbox::on(const ReadyToSend& frame, Bytes rest) {
  const std::uint64_t carried = frame.has_payload != 0 ? frame.size : 0;
  const std::uint32_t index = index_in(frame.send_id);
  if (frame.header_size > rest.size() || rest.size() - frame.header_size != carried)
    return "sent an announcement whose sizes do not add up to its frame";
  if (!is_known(frame.source)) return "named an unknown kind of memory";
  if (const ProtocolViolation violation = check_envelope(frame.space, frame.tag, frame.header_size)) return violation;
  // The sender takes a new index only if all lower ones are in use, and reuses one only after it has given its message
  // up. So it needs about as many indices as it has credits, plus some for sends whose chunks are still out.
  if (index > std::min<std::uint64_t>(announced_.size(), 4 * message_credit_.limit + 65'536))
    return "announced a message under an id that is out of range";
  if (index < announced_.size() && announced_[index] != nullptr) return "announced two messages under one id";
  if (const ProtocolViolation violation = charge(byte_credit_, carried, frame.header_size)) return violation;
  InboundMessage& message = keep(frame.space, frame.tag, frame.size, frame.header_size, copy_out(rest));
  message.has_payload = frame.has_payload != 0;
  message.send_id = frame.send_id;
  message.window = frame.window;
  message.source = frame.source;
  message.priority = frame.priority;
  if (index == announced_.size()) announced_.emplace_back();
  announced_[index] = &message;
  offer(message);
  return nullptr;
}

ProtocolViolation Inbox::on(const NotePart& frame, Bytes part) {
  static_assert(Signal::max_note_size == 64 * kib);
  if (frame.note_size > Signal::max_note_size) return "sent a note above the limit of 64 KiB";
  if (partial_note_.size() == 0) {
    if (const ProtocolViolation violation = charge(note_credit_, note_charge(frame.note_size))) return violation;
    partial_note_ = Block{frame.note_size};
    note_received_ = 0;
  }
  if (frame.note_size != partial_note_.size() || part.size() > frame.note_size - note_received_)
    return "sent a note whose parts do not add up";
  copy_payload(partial_note_.data() + note_received_, part.data(), part.size(),
               {.claims_source = peer_.has_shared_frames});
  note_received_ += part.size();
  if (note_received_ == frame.note_size) offer(keep(Space::note, 0, frame.note_size, 0, std::move(partial_note_)));
  return nullptr;
}

ProtocolViolation Inbox::on_whole_note(Bytes note) {
  if (const ProtocolViolation violation = charge(note_credit_, note_charge(note.size()))) return violation;
  offer(keep(Space::note, 0, note.size(), 0, Block{note}));
  return nullptr;
}

Block Inbox::copy_out(Bytes bytes) const {
  Block copy{bytes.size()};
  copy_message(copy.data(), bytes, {.claims_source = peer_.has_shared_frames});
  return copy;
}

InboundMessage& Inbox::keep(Space space, std::uint64_t tag, std::uint64_t size, std::uint16_t header_size,
                            Block bytes) {
  auto* message = new InboundMessage{*this, space, tag, size};
  message->header_size = header_size;
  message->bytes = std::move(bytes);
  messages_.push_back(*message);
  peer_.metrics().unexpected.count(message->carried().size());
  settle();
  return *message;
}

void Inbox::offer(InboundMessage& message) {
  const std::uint64_t send_id = message.send_id;
  match_or_queue(message);
  // A receive may have taken the message, and so deleted it.
  if (is_refusing_ && find(send_id) != nullptr) refuse_if_waiting(message);
}

void Inbox::match_or_queue(InboundMessage& message) {
  const bool is_tagged = message.space == Space::tag;
  Matcher& matcher = is_tagged ? dispatcher_.tags : dispatcher_.notes;
  MatchQueue& own = is_tagged ? tags : notes;
  const bool is_for_all = !is_tagged || !is_set_aside_;
  matcher.number(message);
  while (message.space != Space::active) {
    PostedReceive* receive = is_for_all ? matcher.find_receive(message.tag, own) : own.find_receive(message.tag);
    if (receive == nullptr) break;
    matcher.take_receive(*receive, message.tag, own);
    if (receive->take(message)) return;
  }
  try {
    if (message.space == Space::active) return dispatcher_.active_messages.offer(message);
    own.keep(message);
    if (is_for_all) matcher.from_any.keep(message);
  } catch (const std::bad_alloc&) {
    peer_.loop().break_down();  // That tells both sides of the loss.
    release(message, Receipt::Fate::discarded);
  }
}

void Inbox::look_for_stall() {
  if (dispatcher_.tags.from_any.has_messages()) silence_.ask();
  const bool is_silent = silence_.is_silent();
  for (const InboundMessage* message : announced_) {
    if (message == nullptr || message->receiving == nullptr) continue;
    silence_.look_later();
    if (is_silent) message->receiving->on_sender_silent();
  }
}

void Inbox::set_aside() noexcept {
  if (std::exchange(is_set_aside_, true)) return;
  silence_.wait_longer_next_time();
  for (InboundMessage& message : messages_) {
    if (message.space == Space::tag) message.places.front().leave();
  }
}

void Inbox::bring_back() {
  if (!std::exchange(is_set_aside_, false)) return;
  // They go behind the other peers' messages, in their own order.
  List<QueuePlace, InOrder> hidden;
  for (InboundMessage& message : messages_) {
    if (message.space != Space::tag) continue;
    message.order = 0;
    dispatcher_.tags.number(message);
    if (!message.is_queued()) continue;
    message.dequeue();
    hidden.push_back(message.places.back());
  }
  while (QueuePlace* place = pop_front(hidden)) offer(place->message);
}

Result<Block> Inbox::allocate_for(const InboundMessage& message) const {
  const std::uint64_t limit = peer_.config.max_allocated_message;
  if (message.size <= limit) return attempt([&] { return Block{message.size}; });
  return make_error(Errc::limit_exceeded, "the message from ", peer_.name, " has ", message.size,
                    " bytes, and WEFT_MAX_ALLOCATED_MESSAGE is ", limit, ".");
}

InboundMessage* Inbox::find(std::uint64_t send_id) const noexcept {
  InboundMessage* message = index_in(send_id) < announced_.size() ? announced_[index_in(send_id)] : nullptr;
  return message != nullptr && message->send_id == send_id ? message : nullptr;
}

void Inbox::forget_sender(InboundMessage& message) noexcept {
  if (message.send_id != 0) announced_[index_in(std::exchange(message.send_id, 0))] = nullptr;
}

void Inbox::on(const Sent& frame) {
  const InboundMessage* message = find(frame.send_id);
  if (message != nullptr && message->receiving != nullptr) message->receiving->on(frame);
}

void Inbox::on(const Withdraw& frame) {
  InboundMessage* message = find(frame.send_id);
  if (message == nullptr) return;  // Its receipt is on the way.
  peer_.outbox().send(Receipt{.fate = Receipt::Fate::withdrawn, .send_id = frame.send_id});
  revoke(*message, make_error(Errc::withdrawn, peer_.name, " cancelled the message after it had been matched"),
         frame.has_written != 0);
}

void Inbox::revoke(InboundMessage& message, const Error& cause, bool has_written) {
  forget_sender(message);
  message.failure = cause;
  if (message.receiving != nullptr) return message.receiving->on_revoked(has_written);
  if (message.is_queued()) release(message, Receipt::Fate::withdrawn);
}

void Inbox::send_receipt(InboundMessage& message, Receipt::Fate fate, Protocol protocol, RouteId route) {
  if (message.send_id == 0) return;
  // If no memory is left for a frame, the connection ends. The caller must still get to complete its receive.
  peer_.loop().or_break_down([&] {
    peer_.outbox().send(Receipt{.fate = fate, .protocol = protocol, .route = route, .send_id = message.send_id});
  });
  forget_sender(message);
}

void Inbox::release(InboundMessage& message, Receipt::Fate fate, Protocol protocol, RouteId route) {
  WEFT_ASSERT(message.receiving == nullptr);
  send_receipt(message, fate, protocol, route);
  PeerMetrics& metrics = peer_.metrics();
  const bool is_note = message.space == Space::note;
  if (fate == Receipt::Fate::received && !is_note) received_.count(message.size);
  const std::size_t held = message.carried().size();
  --metrics.unexpected.operations;
  metrics.unexpected.bytes -= held;
  const std::size_t header_size = message.header_size;
  if (message.space == Space::active && message.is_queued()) dispatcher_.active_messages.remove(message);
  if (protocol != Protocol::eager) silence_.on_payload();
  delete &message;
  peer_.loop().or_break_down(
      [&] { refund(is_note ? note_credit_ : byte_credit_, is_note ? note_charge(held) : held, header_size); });
  if (has_had_burst_ && empty()) [[unlikely]] {
    has_had_burst_ = false;
    for (MatchQueue* queue : {&tags, &dispatcher_.tags.from_any}) queue->shrink();
  }
  if (peer_.has_ended()) peer_.on_idle();
}

void Inbox::put_back(InboundMessage& message) {
  WEFT_ASSERT(!message.is_queued() && message.receiving == nullptr);
  if (message.failure) return release(message, Receipt::Fate::withdrawn);
  offer(message);
}

void Inbox::refuse_if_waiting(InboundMessage& message) {
  const bool has_handler = message.space == Space::active && dispatcher_.active_messages.has_handler(message.tag);
  if (message.is_queued() && !has_handler) release(message, Receipt::Fate::closing);
}

void Inbox::refuse_announcements() {
  is_refusing_ = true;
  for (InboundMessage* message : announced_) {
    if (message != nullptr) refuse_if_waiting(*message);
  }
}

void Inbox::end(const Error& cause) {
  const Error named = make_error(code_of(cause), "the sender, ", peer_.name, ", is gone: ", cause.message());
  // Queued messages are revoked first, so that a receive which loses its own message cannot match one of them.
  for (const bool is_queued : {true, false}) {
    for (InboundMessage* message : announced_) {
      if (message == nullptr || message->is_queued() != is_queued) continue;
      if (message->has_payload) {
        forget_sender(*message);
      } else {
        revoke(*message, named, true);
      }
    }
  }
  silence_.end();
  bring_back();
  const Error& why = dispatcher_.stop_cause() ? dispatcher_.stop_cause() : cause;
  tags.give_up(why);
  notes.give_up(why);
}

}  // namespace weft::detail
