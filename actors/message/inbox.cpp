// What happens to a message when it arrives, and when its sender gives it up.
#include "actors/message/inbox.hpp"

#include "actors/message/rendezvous_receive.hpp"
#include "actors/worker/peer.hpp"
#include "actors/worker/worker_core.hpp"

namespace weft::detail {
namespace {

ProtocolViolation check_envelope(Space space, std::uint64_t tag, std::size_t header_size) noexcept {
  static_assert(Endpoint::max_header_size == 4096);
  switch (space) {
    case Space::tag:
      return header_size == 0 ? nullptr : "sent a tagged message with a header";
    case Space::active:
      if (header_size > Endpoint::max_header_size) return "sent a header above the limit of 4096 bytes";
      return tag <= UINT16_MAX ? nullptr : "sent an active message whose id has more than 16 bits";
    default:
      return "sent an unknown kind of message";
  }
}

std::uint32_t index_in(std::uint64_t send_id) noexcept { return static_cast<std::uint32_t>(send_id) - 1; }

}  // namespace

Inbox::Inbox(Peer& peer) noexcept
    : peer_(peer),
      received_(peer.metrics.received),
      messages_{peer.config.max_unexpected, std::min<std::uint64_t>(peer.config.max_unexpected / 4, 4096)},
      bytes_{peer.config.eager_credit, peer.config.eager_credit / 8 + 1},
      note_bytes_{note_credit(peer.config.eager_credit), note_credit(peer.config.eager_credit) / 8} {}

void Inbox::send_credit() {
  peer_.outbox.send(Credit{
      .messages = static_cast<std::uint32_t>(messages_.owed), .bytes = bytes_.owed, .note_bytes = note_bytes_.owed});
  messages_.owed = bytes_.owed = note_bytes_.owed = 0;
}

inline void Inbox::refund(Account& account, std::uint64_t bytes) {
  --messages_.held;
  account.held -= bytes;
  ++messages_.owed;
  account.owed += bytes;
  if (is_credit_due(0, 0) || account.owed >= account.batch) send_credit();
}

inline ProtocolViolation Inbox::charge_for_keeping(Account& account, std::uint64_t bytes) noexcept {
  ++messages_.held;
  account.held += bytes;
  if (messages_.spent() > messages_.limit) return "sent more unexpected messages than WEFT_MAX_UNEXPECTED allows";
  return account.spent() <= account.limit ? nullptr : "sent more unexpected payload than WEFT_EAGER_CREDIT allows";
}

ProtocolViolation Inbox::on(const Eager& frame, Bytes rest) {
  if (frame.header_size > rest.size()) return "sent a header that is longer than its frame";
  const std::size_t size = rest.size() - frame.header_size;
  if (const ProtocolViolation violation = check_envelope(frame.space, frame.tag, frame.header_size)) return violation;
  if (const ProtocolViolation violation = charge_for_keeping(bytes_, size)) return violation;
  route(keep(frame.space, frame.tag, size, frame.header_size, rest));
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
  // up. So they are about as many as its credits, and some more for sends that wait for their chunks to come back.
  if (index > std::min<std::uint64_t>(announced_.size(), 4 * messages_.limit + 65'536))
    return "announced a message under an id that is out of range";
  if (index < announced_.size() && announced_[index] != nullptr) return "announced two messages under one id";
  if (const ProtocolViolation violation = charge_for_keeping(bytes_, carried)) return violation;
  InboundMessage& arrival = keep(frame.space, frame.tag, frame.size, frame.header_size, rest);
  arrival.has_payload = frame.has_payload != 0;
  arrival.send_id = frame.send_id;
  arrival.window = frame.window;
  arrival.source = frame.source;
  if (index == announced_.size()) announced_.emplace_back();
  announced_[index] = &arrival;
  route(arrival);
  if (is_refusing_ && announced_[index] != nullptr) refuse_if_waiting(arrival);
  return nullptr;
}

ProtocolViolation Inbox::on(const NotePart& frame, Bytes part) {
  static_assert(Signal::max_note_size == 64 * kib);
  if (frame.note_size > Signal::max_note_size) return "sent a note above the limit of 64 KiB";
  if (partial_note_.size() == 0) {
    if (const ProtocolViolation violation = charge_for_keeping(note_bytes_, note_charge(frame.note_size)))
      return violation;
    partial_note_ = Block{frame.note_size};
    note_received_ = 0;
  }
  if (frame.note_size != partial_note_.size() || part.size() > frame.note_size - note_received_)
    return "sent a note whose parts do not add up";
  copy_payload(partial_note_.data() + note_received_, part.data(), part.size(),
               {.claims_source = peer_.has_shared_frames});
  note_received_ += part.size();
  if (note_received_ == frame.note_size) route(keep(Space::note, 0, frame.note_size, 0, std::move(partial_note_)));
  return nullptr;
}

InboundMessage& Inbox::keep(Space space, std::uint64_t tag, std::uint64_t size, std::size_t header_size, Bytes bytes) {
  Block copy{bytes.size()};
  copy_payload(copy.data(), bytes.data(), bytes.size(), {.claims_source = peer_.has_shared_frames});
  return keep(space, tag, size, header_size, std::move(copy));
}

InboundMessage& Inbox::keep(Space space, std::uint64_t tag, std::uint64_t size, std::size_t header_size, Block bytes) {
  auto* arrival = new InboundMessage{peer_, space, tag, size};
  arrival->header_size = static_cast<std::uint16_t>(header_size);
  arrival->bytes = std::move(bytes);
  arrivals_.push_back(*arrival);
  peer_.metrics.unexpected.count(arrival->carried().size());
  if (messages_.spent() == messages_.limit && messages_.owed != 0) send_credit();
  return *arrival;
}

void Inbox::route(InboundMessage& arrival) {
  WorkerCore& worker = peer_.worker;
  if (arrival.space == Space::active) return worker.active_messages.offer(arrival);
  (arrival.space == Space::tag ? worker.tags : worker.notes).offer(arrival);
}

InboundMessage* Inbox::find(std::uint64_t send_id) const noexcept {
  InboundMessage* arrival = index_in(send_id) < announced_.size() ? announced_[index_in(send_id)] : nullptr;
  return arrival != nullptr && arrival->send_id == send_id ? arrival : nullptr;
}

void Inbox::forget_sender(InboundMessage& arrival) noexcept {
  if (arrival.send_id != 0) announced_[index_in(std::exchange(arrival.send_id, 0))] = nullptr;
}

void Inbox::on(const Sent& frame) {
  const InboundMessage* arrival = find(frame.send_id);
  if (arrival != nullptr && arrival->receiving != nullptr) arrival->receiving->on(frame);
}

void Inbox::on(const Withdraw& frame) {
  InboundMessage* arrival = find(frame.send_id);
  if (arrival == nullptr) return;  // Its receipt is on the way.
  peer_.outbox.send(Receipt{.fate = Receipt::Fate::withdrawn, .send_id = frame.send_id});
  revoke(*arrival, make_error(Errc::withdrawn, peer_.name, " cancelled the message after it had been matched"),
         frame.has_written != 0);
}

void Inbox::revoke(InboundMessage& arrival, const Error& cause, bool has_written) {
  forget_sender(arrival);
  arrival.failure = cause;
  if (arrival.receiving != nullptr) return arrival.receiving->on_revoked(has_written);
  if (arrival.is_queued()) release(arrival, Receipt::Fate::withdrawn);
}

void Inbox::send_receipt(InboundMessage& arrival, Receipt::Fate fate, Protocol protocol) {
  if (arrival.send_id != 0) peer_.outbox.send(Receipt{.fate = fate, .protocol = protocol, .send_id = arrival.send_id});
  forget_sender(arrival);
}

void Inbox::release(InboundMessage& arrival, Receipt::Fate fate, Protocol protocol) {
  send_receipt(arrival, fate, protocol);
  PeerMetrics& metrics = peer_.metrics;
  const bool is_note = arrival.space == Space::note;
  if (fate == Receipt::Fate::received && !is_note) metrics.received.count(arrival.size);
  const std::size_t held = arrival.carried().size();
  --metrics.unexpected.operations;
  metrics.unexpected.bytes -= held;
  delete &arrival;
  refund(is_note ? note_bytes_ : bytes_, is_note ? note_charge(held) : held);
  if (peer_.has_ended()) peer_.review_soon();
}

void Inbox::put_back(InboundMessage& arrival) {
  if (arrival.failure) return release(arrival, Receipt::Fate::withdrawn);
  const std::uint64_t send_id = arrival.send_id;
  route(arrival);
  if (is_refusing_ && find(send_id) != nullptr) refuse_if_waiting(arrival);
}

void Inbox::refuse_if_waiting(InboundMessage& arrival) {
  const bool has_handler = arrival.space == Space::active && peer_.worker.active_messages.has_handler(arrival.tag);
  if (arrival.is_queued() && !has_handler) release(arrival, Receipt::Fate::closing);
}

void Inbox::refuse_announcements() {
  is_refusing_ = true;
  for (InboundMessage* arrival : announced_) {
    if (arrival != nullptr) refuse_if_waiting(*arrival);
  }
}

void Inbox::end(const Error& cause) {
  const Error named = make_error(code_of(cause), "the sender, ", peer_.name, ", is gone: ", cause.message());
  // First the queued ones, so that no receive which is set free below can take one of them.
  for (const bool is_queued : {true, false}) {
    for (InboundMessage* arrival : announced_) {
      if (arrival == nullptr || arrival->is_queued() != is_queued) continue;
      if (arrival->has_payload) {
        forget_sender(*arrival);
      } else {
        revoke(*arrival, named, true);
      }
    }
  }
  peer_.worker.tags.give_up(&peer_, cause);
}

}  // namespace weft::detail
