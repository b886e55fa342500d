// The queue of messages that wait for room or credit.
#include "actors/message/send_queue.hpp"

#include "actors/message/rendezvous_send.hpp"

namespace weft::detail {

bool SendQueue::may_get_credit_soon(std::size_t size) {
  const std::chrono::nanoseconds round_trip{peer_.outbox().capabilities().round_trip_ns};
  if (round_trip.count() != 0 && size <= all_bytes_ && !is_credit_overdue_) {
    if (!credit_timer_.is_set()) peer_.loop().set(credit_timer_, 3 * round_trip);
    return true;
  }
  // It waits for two pumps, because the outbox may be polled before the lane in a turn.
  if (turns_without_credit_ > 2) return false;
  ++turns_without_credit_;
  peer_.outbox().pump_soon();
  return true;
}

void SendQueue::on_credit_overdue() {
  is_credit_overdue_ = true;
  peer_.outbox().pump_soon();
}

bool SendQueue::try_send_note(Bytes note, std::optional<std::uint64_t>& mark) {
  const std::uint64_t charge = note_charge(note.size());
  if (message_credit_ == 0 || charge > note_credit_ || !peer_.outbox().is_free()) return false;
  const NotePart head{.note_size = static_cast<std::uint32_t>(note.size())};
  const std::size_t room = peer_.outbox().capabilities().max_frame - sizeof head;
  const auto take_part = [&] {
    const Bytes part = note.first(std::min(note.size(), room));
    note = note.subspan(part.size());
    return part;
  };
  const Bytes first = take_part();
  std::byte* at = peer_.outbox().reserve(sizeof head + first.size());
  if (at == nullptr) return false;
  put_bytes(put_bytes(at, bytes_of(head)), first);
  spend(0, 0);
  note_credit_ -= charge;
  ++notes_sent_;
  mark = peer_.outbox().commit(Urgency::may_wait);
  if (!note.empty()) mark.reset();
  // The later parts go as control frames, which never fail. While any waits in the outbox, no other note is sent.
  while (!note.empty()) {
    const Bytes part = take_part();
    const Block frame{sizeof head + part.size()};
    put_bytes(put_bytes(frame.data(), bytes_of(head)), part);
    peer_.outbox().send_bytes(frame.bytes());
  }
  return true;
}

bool SendQueue::try_spend_on_early_note(std::size_t size) noexcept {
  const std::uint64_t charge = note_charge(size);
  if (!notes_.empty() || message_credit_ <= all_messages_ / 2 || note_credit_ < charge + all_note_bytes_ / 2)
    return false;
  --message_credit_;
  note_credit_ -= charge;
  return true;
}

void SendQueue::refund_early_note(std::size_t size) {
  // A peer that has returned this credit too gains nothing by it.
  message_credit_ = std::min(message_credit_ + 1, all_messages_);
  note_credit_ = std::min(note_credit_ + note_charge(size), all_note_bytes_);
  if (!queue_.empty() || !notes_.empty()) peer_.outbox().pump_soon();
}

bool SendQueue::pump() {
  bool has_more = false;
  for (List<Entry>* queue : {&queue_, &notes_}) {
    // The budget is enough to empty a deep queue, after which sends finish inside their calls again.
    unsigned budget = 2048;
    while (!queue->empty() && budget != 0 && queue->front().try_send()) --budget;
    has_more |= budget == 0;
  }
  if (queue_.empty()) peer_.on_idle();
  return has_more;
}

void SendQueue::on_sent(std::uint64_t mark) {
  while (!departing_.empty() && departing_.front().mark_ <= mark) pop_front(departing_)->on_departed();
  if (is_idle()) peer_.on_idle();
}

ProtocolViolation SendQueue::on(const Credit& credit) {
  if (credit.messages > all_messages_ - message_credit_ || credit.bytes > all_bytes_ - byte_credit_ ||
      credit.note_bytes > all_note_bytes_ - note_credit_)
    return "returned more credit than was spent";
  if (credit.further_bytes > max_grown_credit - std::min(all_bytes_, max_grown_credit))
    return "raised the credit above the limit of 64 MiB";
  message_credit_ += credit.messages;
  byte_credit_ += credit.bytes + credit.further_bytes;
  all_bytes_ += credit.further_bytes;
  if (credit.bytes != 0) {
    is_credit_overdue_ = false;
    credit_timer_.cancel();
  }
  note_credit_ += credit.note_bytes;
  turns_without_credit_ = 0;
  if (!queue_.empty() || !notes_.empty()) peer_.outbox().pump_soon();
  return nullptr;
}

// A send that was cancelled may be gone by the time that the receiver's frames for it arrive.
ProtocolViolation SendQueue::on(const ClearToSend& frame) {
  RendezvousSend* send = rendezvous_.find(frame.send_id);
  return send != nullptr ? send->on(frame) : nullptr;
}

void SendQueue::on(const Reading& frame) {
  if (RendezvousSend* send = rendezvous_.find(frame.send_id)) send->on(frame);
}

ProtocolViolation SendQueue::on(const Receipt& frame) {
  if (frame.protocol > Protocol::fragments || frame.fate > Receipt::Fate::too_large)
    return "sent an unknown kind of receipt";
  if (RendezvousSend* send = rendezvous_.find(frame.send_id)) send->on(frame);
  return nullptr;
}

void SendQueue::remove_rendezvous(std::uint64_t send_id) noexcept {
  rendezvous_.remove(send_id);
  if (is_idle()) peer_.on_idle();
}

void SendQueue::end(const Error& cause) {
  credit_timer_.cancel();
  for (List<Entry>* list : {&departing_, &queue_, &notes_}) {
    while (Entry* entry = pop_front(*list)) entry->on_dropped(cause);
  }
  rendezvous_.for_each([&](RendezvousSend& send) { send.on_end(cause); });
}

}  // namespace weft::detail
