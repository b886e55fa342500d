// The sending side of all messages to one peer: it keeps their order, and spends the credits that the peer has given.
//
// Each message takes one message credit, and an eager one also a credit for each byte of payload. Without byte credit
// only the announcement is sent. Without message credit the sender waits.
//
// Notes have a queue and a byte credit of their own, so that a note and a message never wait behind each other.
#pragma once

#include <optional>

#include "actors/wire/outbox.hpp"
#include "engine/support/copy.hpp"

namespace weft::detail {

class Peer;
class RendezvousSend;

class SendQueue final : public Outbox::Source, Immovable {
 public:
  /// Waits for its place in the order, or after that for its frame to leave.
  class Entry : public Link<Entry> {
   public:
    /// It is first in the queue. Returns false if it has to go on waiting; otherwise it has unlinked itself.
    virtual bool try_send() = 0;
    virtual void on_departed() {}
    /// It has been unlinked, because the connection has ended.
    virtual void on_dropped(const Error& /*cause*/) {}

   protected:
    ~Entry() = default;

   private:
    friend SendQueue;
    std::uint64_t mark_ = 0;
  };

  SendQueue(Outbox& outbox, std::uint64_t message_credit, std::uint64_t byte_credit, Callback on_idle) noexcept
      : outbox_(outbox),
        message_credit_(message_credit),
        byte_credit_(byte_credit),
        note_credit_(note_credit(byte_credit)),
        all_messages_(message_credit),
        all_bytes_(byte_credit),
        on_idle_(on_idle) {}

  [[nodiscard]] bool has_queue() const noexcept { return !is_empty(queue_); }
  [[nodiscard]] bool is_idle() const noexcept { return queue_.empty() && departing_.empty() && rendezvous.empty(); }
  [[nodiscard]] bool has_byte_credit(std::size_t size) const noexcept { return size <= byte_credit_; }
  /// Credit may be waiting unread in the lane. True until the loop has turned once since it ran out.
  bool may_get_credit_soon();

  /// For the first in line. Sets `mark` as `Lane::commit` does, or returns false if credit or room is lacking.
  template <class Frame>
  bool try_send(const Frame& frame, Bytes header, Bytes payload, std::uint64_t& mark) {
    if (message_credit_ == 0 || payload.size() > byte_credit_) return false;
    std::byte* at = outbox_.reserve(sizeof frame + header.size() + payload.size());
    if (at == nullptr) return false;
    std::memcpy(at, &frame, sizeof frame);
    copy_payload(put_bytes(at + sizeof frame, header), payload.data(), payload.size());
    spend(payload.size());
    mark = outbox_.commit(Urgency::may_wait);
    return true;
  }
  bool try_send_eager(Space space, std::uint64_t tag, Bytes header, Bytes payload, std::uint64_t& mark) {
    const Eager frame{.space = space, .header_size = static_cast<std::uint16_t>(header.size()), .tag = tag};
    return try_send(frame, header, payload, mark);
  }
  /// For the first note in line. It sends all of the note or nothing. Sets `mark` as `Lane::commit` does, or to
  /// nothing for a note in parts, some of which may have to wait in the outbox.
  bool try_send_note(Bytes note, std::optional<std::uint64_t>& mark);
  /// For a caller that writes to the lane itself: whether an eager message may go now, and that it has.
  [[nodiscard]] bool is_clear_for(std::size_t size) const noexcept {
    return !has_queue() && !outbox_.has_backlog() && message_credit_ != 0 && has_byte_credit(size);
  }
  void spend(std::size_t size) noexcept {
    --message_credit_;
    byte_credit_ -= size;
    ++sent;
  }
  [[nodiscard]] bool has_message_credit() const noexcept { return message_credit_ != 0; }

  /// Sends it now if nothing is ahead of it and it can go.
  void enqueue(Entry& entry) {
    if (queue_.empty() && entry.try_send()) return;
    queue_.push_back(entry);
  }
  void enqueue_note(Entry& entry) {
    if (notes_.empty() && entry.try_send()) return;
    notes_.push_back(entry);
  }
  /// Takes it out of line.
  void remove(Entry& entry) {
    entry.unlink();
    outbox_.pump_soon();
  }
  void await_departure(Entry& entry, std::uint64_t mark) noexcept {
    entry.mark_ = mark;
    departing_.push_back(entry);
  }

  void on_sent(std::uint64_t mark);
  ProtocolViolation on(const Credit& credit);
  ProtocolViolation on(const ClearToSend& frame);
  ProtocolViolation on(const Receipt& frame);
  void forget(std::uint64_t send_id);
  void end(const Error& cause);

  IdTable<RendezvousSend> rendezvous;
  std::uint64_t sent = 0;  ///< Messages so far.
  std::uint64_t notes_sent = 0;
  unsigned downloads = 0;       ///< Payloads that have been, or are being, copied out of GPU memory.
  std::uint64_t confirmed = 0;  ///< How many messages a flush has seen arrive.

 private:
  bool pump() override;

  Outbox& outbox_;
  std::uint64_t message_credit_;
  std::uint64_t byte_credit_;
  std::uint64_t note_credit_;
  List<Entry> queue_;
  List<Entry> notes_;
  List<Entry> departing_;
  unsigned turns_without_credit_ = 0;
  std::uint64_t all_messages_;  // The credits, with none spent.
  std::uint64_t all_bytes_;
  Callback on_idle_;
};

}  // namespace weft::detail
