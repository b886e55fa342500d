// The receiving side of all messages from one peer. It passes them to the worker's matchers and handlers, owns those
// that have to wait, and gives the sender its credit back.
#pragma once

#include "actors/message/message_dispatcher.hpp"

namespace weft::detail {

class Inbox : Immovable {
 public:
  Inbox(PeerServices& peer, FrameChannel& lane, TransferRouter& router, MessageDispatcher& dispatcher) noexcept;
  ~Inbox() { messages_.clear_and_dispose(std::default_delete<InboundMessage>{}); }

  // These never change, so any thread may call.
  [[nodiscard]] PeerServices& peer() const noexcept { return peer_; }
  [[nodiscard]] TransferRouter& router() const noexcept { return router_; }
  [[nodiscard]] MessageDispatcher& dispatcher() const noexcept { return dispatcher_; }

  /// The immediate path of a receive. If the next frame in the lane is a message that fits the filter and the buffer,
  /// this copies it out and sets `tag` and `size`. The matcher must have no receive or message that would go first.
  [[gnu::always_inline]] bool try_now(const TagFilter& filter, const LocalBytes& buffer, Tag& tag, std::size_t& size) {
    if (peer_.has_ended() || peer_.loop().in_turn()) return false;
    const Bytes frame = lane_.peek_frame();
    EagerMessage message;
    if (!is_eager(frame) || parse_eager(frame, message) != nullptr || message.space != Space::tag ||
        !filter.fits(message.tag) || message.body.size() > buffer.size ||
        !dispatcher_.try_spend_immediate_budget(message.body.size()))
      return false;
    tag = Tag{message.tag};
    size = message.body.size();
    MetricsRow& row = peer_.metrics().immediate_row(OperationKind::receive);
    const Stopwatch watch = row.begin_in_call();
    copy_message(buffer.data, message.body, {.claims_source = peer_.has_shared_frames});
    lane_.skip_frame();
    row.succeed_in_call(watch, size);
    dispatcher_.tags().count_match();
    count_delivered(size);
    return true;
  }

  /// Hands a message from the lane's memory to a waiting receive or a handler. If false, it has to go through `on`.
  bool try_deliver(const EagerMessage& message) {
    if (message.space == Space::tag) [[likely]] {
      dispatcher_.on_tagged_frame(*this);
      PostedReceive* receive = dispatcher_.tags().find_receive(message.tag, this);
      if (receive == nullptr || !receive->has_buffer) return false;
      dispatcher_.tags().take_receive(*receive);
      receive->deliver(*this, message.tag, message.body);
    } else {
      if (!dispatcher_.active_messages().try_deliver(*this, message.tag, message.header(), message.payload()))
        return false;
      if (message.body.size() > cache_line && peer_.has_shared_frames) claim_lines(message.body);
    }
    count_delivered(message.payload().size());
    return true;
  }

  ProtocolViolation on(const EagerMessage& message);
  ProtocolViolation on(const ReadyToSend& frame, Bytes rest);
  ProtocolViolation on(const NotePart& frame, Bytes part);
  void on(const Sent& frame);
  void on(const Withdraw& frame);

  /// Memory for a message's payload, within the limit that the settings give.
  [[nodiscard]] Result<Block> allocate_for(const InboundMessage& message) const;
  /// Tells the sender of an announced message its fate, unless it has been told or has given up.
  void send_receipt(InboundMessage& message, Receipt::Fate fate, Protocol protocol);
  /// Sends the receipt, deletes the message and refunds its credit.
  void release(InboundMessage& message, Receipt::Fate fate, Protocol protocol = Protocol::eager);
  /// Returns a message that a receive has let go of to its place in the queue.
  [[gnu::noinline]] void put_back(InboundMessage& message);

  /// Refuses the announced messages that nothing receives, now and later, so that their sender can finish closing.
  void refuse_announcements();
  void end(const Error& cause);

  [[nodiscard]] bool empty() const noexcept { return is_empty(messages_); }

 private:
  /// One kind of credit. What the sender has spent is either held by a waiting message, or owed to the sender.
  struct Account {
    std::uint64_t limit;
    std::uint64_t batch;
    std::uint64_t held = 0;
    std::uint64_t owed = 0;

    [[nodiscard]] std::uint64_t spent() const noexcept { return held + owed; }
  };

  /// A message that went straight to its receiver held no memory, so the sender's credit needs no check.
  void count_delivered(std::size_t size) {
    peer_.metrics().received.count(size);
    ++message_credit_.owed;
    byte_credit_.owed += size;
    if (is_credit_due()) send_credit();
  }
  /// Credit goes back in batches, but at once to a sender that has run out.
  [[nodiscard]] bool is_credit_due() const noexcept {
    return message_credit_.owed >= std::min(message_credit_.batch, message_credit_.limit - message_credit_.held) ||
           byte_credit_.owed >= byte_credit_.batch;
  }
  ProtocolViolation charge(Account& account, std::uint64_t bytes) noexcept;
  void refund(Account& account, std::uint64_t bytes);
  [[gnu::noinline]] void send_credit();
  [[nodiscard]] Block copy_out(Bytes bytes) const;
  InboundMessage& keep(Space space, std::uint64_t tag, std::uint64_t size, std::uint16_t header_size, Block bytes);
  void offer(InboundMessage& message);
  void refuse_if_waiting(InboundMessage& message);
  void revoke(InboundMessage& message, const Error& cause, bool has_written);
  [[nodiscard]] InboundMessage* find(std::uint64_t send_id) const noexcept;
  void forget_sender(InboundMessage& message) noexcept;

  PeerServices& peer_;
  FrameChannel& lane_;
  TransferRouter& router_;
  MessageDispatcher& dispatcher_;
  alignas(cache_line) Account message_credit_;
  Account byte_credit_;
  Account note_credit_;
  Block partial_note_;  // The note whose parts are arriving, of which `note_received_` bytes are here.
  std::size_t note_received_ = 0;
  bool is_refusing_ = false;
  List<InboundMessage, InInbox> messages_;
  PoolVector<InboundMessage*> announced_;  // By the index in the sender's id.
};

}  // namespace weft::detail
