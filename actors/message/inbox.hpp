// The receiving side of all messages from one peer: it passes them to the worker's matchers and handlers, owns those
// that have to wait, and gives the sender its credit back.
#pragma once

#include "actors/message/matcher.hpp"
#include "actors/metrics/peer_metrics.hpp"

namespace weft::detail {

class Inbox : Immovable {
 public:
  explicit Inbox(Peer& peer) noexcept;
  ~Inbox() { arrivals_.clear_and_dispose(std::default_delete<InboundMessage>{}); }

  /// Copies a tagged message straight from the lane into a waiting receive. False if it has to go through `on`.
  bool try_deliver(Matcher& tags, std::uint64_t tag, Bytes payload) {
    PostedReceive* receive = tags.find_receive(tag, &peer_);
    if (receive == nullptr || !receive->has_buffer) return false;
    tags.take_receive(*receive);
    receive->deliver(peer_, tag, payload);
    count_delivered(payload.size());
    return true;
  }
  /// For a message that went straight to its receiver. Nothing is held, so the sender's credit needs no check.
  void count_delivered(std::size_t size) {
    count_owed(size);
    if (is_credit_due(0, 0)) send_credit();
  }
  /// The same in two steps, for a caller that cannot send credit.
  [[nodiscard]] bool owes_credit_after(std::size_t size) const noexcept { return is_credit_due(1, size); }
  void count_owed(std::size_t size) noexcept {
    received_.count(size);
    ++messages_.owed;
    bytes_.owed += size;
  }

  ProtocolViolation on(const Eager& frame, Bytes rest);
  ProtocolViolation on(const ReadyToSend& frame, Bytes rest);
  ProtocolViolation on(const NotePart& frame, Bytes part);
  void on(const Sent& frame);
  void on(const Withdraw& frame);

  /// Tells the sender, if that still waits.
  void send_receipt(InboundMessage& arrival, Receipt::Fate fate, Protocol protocol);
  /// The end of an arrival: sends the receipt, and deletes it.
  void release(InboundMessage& arrival, Receipt::Fate fate, Protocol protocol = Protocol::eager);
  /// Puts a tagged message that a receive has let go of back in its place.
  [[gnu::noinline]] void put_back(InboundMessage& arrival);

  /// This side is closing, so nothing will be received that its sender still waits on.
  void refuse_announcements();
  void end(const Error& cause);

  [[nodiscard]] bool empty() const noexcept { return is_empty(arrivals_); }

 private:
  /// What the sender has spent and not got back: what is held here, and what is owed to it.
  struct Account {
    std::uint64_t limit;
    std::uint64_t batch;
    std::uint64_t held = 0;
    std::uint64_t owed = 0;

    [[nodiscard]] std::uint64_t spent() const noexcept { return held + owed; }
  };

  ProtocolViolation charge_for_keeping(Account& account, std::uint64_t bytes) noexcept;
  /// With so many more owed. Credit goes back in batches, but at once to a sender that has run out.
  [[nodiscard]] bool is_credit_due(std::uint64_t messages, std::uint64_t bytes) const noexcept {
    return messages_.owed + messages >= std::min(messages_.batch, messages_.limit - messages_.held) ||
           bytes_.owed + bytes >= bytes_.batch;
  }
  void refund(Account& account, std::uint64_t bytes);
  [[gnu::noinline]] void send_credit();
  InboundMessage& keep(Space space, std::uint64_t tag, std::uint64_t size, std::size_t header_size, Bytes bytes);
  InboundMessage& keep(Space space, std::uint64_t tag, std::uint64_t size, std::size_t header_size, Block bytes);
  void route(InboundMessage& arrival);
  void refuse_if_waiting(InboundMessage& arrival);
  void revoke(InboundMessage& arrival, const Error& cause, bool has_written);
  [[nodiscard]] InboundMessage* find(std::uint64_t send_id) const noexcept;
  void forget_sender(InboundMessage& arrival) noexcept;

  Peer& peer_;
  Volume& received_;
  Account messages_;
  Account bytes_;
  Account note_bytes_;
  Block partial_note_;  // The note whose parts are arriving, of which `note_received_` bytes are here.
  std::size_t note_received_ = 0;
  bool is_refusing_ = false;
  List<InboundMessage, OfPeer> arrivals_;
  PoolVector<InboundMessage*> announced_;  // By the index in the sender's id.
};

}  // namespace weft::detail
