// The sending side of all messages to one peer: it keeps their order, and spends the credits that the peer has given.
//
// Each message takes its `message_charge`, and an eager one also a credit for each byte of payload. Without byte credit
// only the announcement is sent. Without message credit the sender waits.
//
// Notes, which signal puts and reads, have a queue and a byte credit of their own. Each still takes a message credit.
#pragma once

#include <optional>

#include "actors/transfer/transfer_router.hpp"

namespace weft::detail {

class RendezvousSend;

class SendQueue final : Outbox::Source, Immovable {
 public:
  /// Waits for its turn to be sent, and after that, perhaps, for its frame to leave the lane.
  class Entry : public Link<Entry> {
   public:
    /// The entry is first in its queue. It returns false to go on waiting, or unlinks itself and returns true.
    virtual bool try_send() = 0;
    virtual void on_departed() {}
    /// The connection has ended, and the entry has been unlinked.
    virtual void on_dropped(const Error& /*cause*/) {}

   protected:
    ~Entry() = default;

   private:
    friend SendQueue;
    std::uint64_t mark_ = 0;
  };

  SendQueue(PeerServices& peer, TransferRouter& router, std::uint64_t message_credit,
            std::uint64_t byte_credit) noexcept
      : Source(peer.outbox()),
        peer_(peer),
        router_(router),
        message_credit_(message_credit),
        byte_credit_(byte_credit),
        note_credit_(note_credit(byte_credit)),
        all_messages_(message_credit),
        all_bytes_(byte_credit),
        all_note_bytes_(note_credit_) {}

  [[nodiscard]] PeerServices& peer() const noexcept { return peer_; }
  [[nodiscard]] TransferRouter& router() const noexcept { return router_; }

  /// The immediate path of a send: a small message with nothing ahead of it goes straight into the lane. False if it
  /// has to be queued. If it has left, `mark` is 0 and it has been counted. Otherwise the caller awaits its departure.
  template <class Guard>
  [[gnu::always_inline]] bool try_now(const Guard& guard, Space space, std::uint64_t tag, Bytes header, Bytes payload,
                                      Stopwatch& watch, std::uint64_t& mark) {
    MetricsRow& row = peer_.metrics().immediate_row(sending_kind(space));
    if (!peer_.is_open() || !is_empty(queue_) || payload.size() >= router_.selector().always_eager_below() ||
        !has_credit(header.size(), payload.size()) || !row.try_begin_in_call(guard, watch)) [[unlikely]]
      return false;
    const Eager frame = eager_head(space, tag, header);
    if constexpr (is_fast_entry<Guard>) {
      if (!peer_.outbox().try_send_short(frame, header, payload)) return false;
      spend(header.size(), payload.size());
    } else if (!try_send(frame, header, payload, mark)) {
      return false;
    }
    if (mark == 0) row.succeed_in_call(watch, payload.size());
    return true;
  }

  /// Sends the entry at once if nothing is ahead of it and it can go.
  void enqueue(Entry& entry) { enqueue_in(queue_, entry); }
  [[nodiscard]] bool has_queued_notes() const noexcept { return !notes_.empty(); }
  void enqueue_note(Entry& entry) { enqueue_in(notes_, entry); }
  void remove(Entry& entry) {
    entry.unlink();
    peer_.outbox().pump_soon();
  }
  void await_departure(Entry& entry, std::uint64_t mark) noexcept {
    entry.mark_ = mark;
    departing_.push_back(entry);
  }

  // The entry that is first in its queue sends with these. Each sets `mark` as the lane's `commit` does, or returns
  // false if credit or room is lacking.
  template <class Frame>
  [[gnu::always_inline]] bool try_send(const Frame& frame, Bytes header, Bytes payload, std::uint64_t& mark) {
    if (std::is_same_v<Frame, Eager> && payload.size() <= small_operation) peer_.note_small_message(false);
    if (!has_credit(header.size(), payload.size())) return false;
    Outbox& outbox = peer_.outbox();
    std::byte* at = outbox.reserve(sizeof frame + header.size() + payload.size());
    if (at == nullptr) return false;
    std::memcpy(at, &frame, sizeof frame);
    if (!header.empty()) copy_message(at + sizeof frame, header);
    copy_message(at + sizeof frame + header.size(), payload);
    spend(header.size(), payload.size());
    mark = outbox.commit(Urgency::may_wait);
    return true;
  }
  /// A note that takes several frames gets no mark, since its later parts may wait in the outbox.
  bool try_send_note(Bytes note, std::optional<std::uint64_t>& mark);
  /// Spends the credit of a note that goes as an early signal, unless that would keep others waiting.
  bool try_spend_on_early_note(std::size_t size) noexcept;
  /// Has a flush confirm such a note, whose sender no longer waits for its answer.
  void count_early_note() noexcept {
    ++messages_sent_;
    ++notes_sent_;
  }
  /// Takes that credit back once the peer has declined the note.
  void refund_early_note(std::size_t size);

  [[nodiscard]] bool has_message_credit(std::size_t header_size) const noexcept {
    return message_credit_ >= message_charge(header_size, all_messages_);
  }
  [[nodiscard]] bool has_byte_credit(std::size_t size) const noexcept { return size <= byte_credit_; }
  /// Credit may be waiting unread in the lane, so this is true until the loop has turned once since it ran out.
  /// On a long link, where a rendezvous would cost each message several trips, it is true for a few round trips.
  bool may_get_credit_soon(std::size_t size);

  /// Gives an announced message the id by which the receiver's frames find it.
  std::uint64_t add_rendezvous(RendezvousSend& send) { return rendezvous_.add(send); }
  void remove_rendezvous(std::uint64_t send_id) noexcept;

  /// A flush uses these counts to tell whether it has to ask the peer.
  [[nodiscard]] std::uint64_t messages_sent() const noexcept { return messages_sent_; }
  [[nodiscard]] std::uint64_t notes_sent() const noexcept { return notes_sent_; }
  [[nodiscard]] bool has_unconfirmed() const noexcept { return !queue_.empty() || messages_sent_ != confirmed_; }
  void confirm(std::uint64_t messages) noexcept { confirmed_ = messages; }

  [[nodiscard]] bool is_idle() const noexcept { return queue_.empty() && departing_.empty() && rendezvous_.empty(); }
  void on_sent(std::uint64_t mark);
  ProtocolViolation on(const Credit& credit);
  ProtocolViolation on(const ClearToSend& frame);
  void on(const Reading& frame);
  ProtocolViolation on(const Receipt& frame);
  void end(const Error& cause);

 private:
  friend class HostCopy;

  static void enqueue_in(List<Entry>& queue, Entry& entry) {
    if (!queue.empty() || !entry.try_send()) queue.push_back(entry);
  }
  [[nodiscard]] bool has_credit(std::size_t header_size, std::size_t size) const noexcept {
    return has_message_credit(header_size) && has_byte_credit(size);
  }
  void spend(std::size_t header_size, std::size_t size) noexcept {
    message_credit_ -= message_charge(header_size, all_messages_);
    byte_credit_ -= size;
    ++messages_sent_;
  }
  bool pump() override;
  void on_credit_overdue();

  PeerServices& peer_;
  TransferRouter& router_;
  std::uint64_t message_credit_;
  std::uint64_t byte_credit_;
  std::uint64_t messages_sent_ = 0;  // Notes count too.
  List<Entry> queue_;
  List<Entry> notes_;
  List<Entry> departing_;
  IdTable<RendezvousSend> rendezvous_;
  std::uint64_t note_credit_;
  std::uint64_t all_messages_;  // The credits, with none spent.
  std::uint64_t all_bytes_;
  std::uint64_t all_note_bytes_;
  std::uint64_t notes_sent_ = 0;
  std::uint64_t confirmed_ = 0;
  unsigned turns_without_credit_ = 0;
  unsigned host_copies_ = 0;
  bool is_credit_overdue_ = false;
  Timer credit_timer_{Callback::to<&SendQueue::on_credit_overdue>(this)};
};

}  // namespace weft::detail
