// The queue of messages that wait for room or credit.
#include "actors/tag/messenger.hpp"

#include "actors/tag/rendezvous_send.hpp"

namespace weft::detail {

bool Messenger::may_get_credit_soon() {
  // Two pumps, because the outbox may come before the lane in a turn.
  if (turns_without_credit_ > 2) return false;
  ++turns_without_credit_;
  outbox_.pump_soon();
  return true;
}

bool Messenger::pump() {
  // Enough to empty a deep queue, after which sends finish inside their calls again.
  for (unsigned budget = 2048; !queue_.empty(); --budget) {
    if (budget == 0) return true;
    if (!queue_.front().try_send()) return false;
  }
  on_idle_();
  return false;
}

void Messenger::on_sent(std::uint64_t mark) {
  while (!departing_.empty() && departing_.front().mark_ <= mark) pop_front(departing_)->on_departed();
  if (is_idle()) on_idle_();
}

Offence Messenger::on(const Credit& credit) {
  if (credit.messages > all_messages_ - message_credit_ || credit.bytes > all_bytes_ - byte_credit_)
    return "returned more credit than was spent";
  message_credit_ += credit.messages;
  byte_credit_ += credit.bytes;
  turns_without_credit_ = 0;
  if (!queue_.empty()) outbox_.pump_soon();
  return nullptr;
}

// A send that was cancelled may be gone by the time that the receiver's frames for it arrive.
Offence Messenger::on(const ClearToSend& frame) {
  RendezvousSend* send = rendezvous.find(frame.send_id);
  return send != nullptr ? send->on(frame) : nullptr;
}

Offence Messenger::on(const Receipt& frame) {
  if (frame.protocol > Protocol::fragments || frame.fate > Receipt::Fate::too_large)
    return "sent an unknown kind of receipt";
  if (RendezvousSend* send = rendezvous.find(frame.send_id)) send->on(frame);
  return nullptr;
}

void Messenger::forget(std::uint64_t send_id) {
  rendezvous.remove(send_id);
  if (is_idle()) on_idle_();
}

void Messenger::end(const Error& cause) {
  for (List<Entry>* list : {&departing_, &queue_}) {
    while (Entry* entry = pop_front(*list)) entry->on_dropped(cause);
  }
  rendezvous.for_each([&](RendezvousSend& send) { send.on_end(cause); });
}

}  // namespace weft::detail
