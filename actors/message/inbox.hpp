// The receiving side of all messages from one peer. It passes them to the worker's matchers and handlers, owns those
// that have to wait, and gives the sender its credit back.
#pragma once

#include "actors/message/message_dispatcher.hpp"
#include "actors/message/silence_watch.hpp"

namespace weft::detail {

class Inbox : Immovable {
 public:
  Inbox(PeerServices& peer, FrameChannel& lane, TransferRouter& router, MessageDispatcher& dispatcher) noexcept;
  ~Inbox() { messages_.clear_and_dispose(std::default_delete<InboundMessage>{}); }

  // These never change, so any thread may call.
  [[nodiscard]] PeerServices& peer() const noexcept { return peer_; }
  [[nodiscard]] TransferRouter& router() const noexcept { return router_; }
  [[nodiscard]] MessageDispatcher& dispatcher() const noexcept { return dispatcher_; }

  /// Whether a receive is posted that could take a message from here.
  [[nodiscard]] bool is_awaited() const noexcept {
    return tags.has_receives() || dispatcher_.tags.from_any.has_receives();
  }

  /// The immediate path of a receive. If the next frame in the lane is a message that fits the filter and the buffer,
  /// this copies it out and sets `tag` and `size`.
  template <class Guard>
  [[gnu::always_inline]] bool try_now(const Guard& guard, const TagFilter& filter, const LocalBytes& buffer, Tag& tag,
                                      std::size_t& size) {
    MatchQueue& queue = filter.source != nullptr ? tags : dispatcher_.tags.from_any;
    if (is_awaited() || (is_fast_entry<Guard> ? queue.has_messages() : queue.find_message(filter) != nullptr) ||
        !dispatcher_.has_immediate_budget() || peer_.has_ended() || is_set_aside_) [[unlikely]]
      return false;
    MetricsRow& row = peer_.metrics().immediate_row(OperationKind::receive);
    Stopwatch watch;
    if constexpr (is_fast_entry<Guard>) {
      if (!expects_short_ || !row.try_begin_in_call(guard, watch) || !take_short(filter, buffer, tag, size))
        return false;
    } else {
      EagerMessage message;
      if (!peek(filter, message) || message.body.size() > buffer.size) return false;
      watch = row.begin_in_call();
      copy_message(buffer.data, message.body, {.claims_source = peer_.has_shared_frames});
      lane_.skip_frame();
      tag = Tag{message.tag};
      size = message.body.size();
      expects_short_ = size <= FrameChannel::max_short_bytes;
    }
    row.succeed_in_call(watch, size);
    dispatcher_.count_immediate(tag.value, size);
    count_delivered(size);
    return true;
  }

  /// Hands a message from the lane's memory to a waiting receive or a handler. If false, it has to go through `on`.
  bool try_deliver(const EagerMessage& message) {
    if (message.space == Space::tag) [[likely]] {
      dispatcher_.on_tagged_frame(*this);
      PostedReceive* receive = dispatcher_.tags.find_receive(message.tag, tags);
      if (receive == nullptr || !receive->has_buffer || is_set_aside_) return false;
      dispatcher_.tags.take_receive(*receive, message.tag, tags);
      receive->deliver(*this, message.tag, message.body);
    } else {
      ActiveMessages& handlers = dispatcher_.active_messages;
      if (!handlers.takes_whole(message.tag) || (!empty() && handlers.has_waiting(*this, message.tag))) return false;
      handlers.run_metered(peer_, message.tag, message.header(), message.payload());
      if (message.body.size() > cache_line && peer_.has_shared_frames) claim_lines(message.body);
      if (const std::uint64_t credits = credits_for(message.header_size); credits != 1) [[unlikely]] {
        message_credit_.owed += credits - 1;
        settle_at_.operations = 0;
      }
    }
    count_delivered(message.payload().size());
    return true;
  }

  ProtocolViolation on(const EagerMessage& message);
  ProtocolViolation on(const ReadyToSend& frame, Bytes rest);
  ProtocolViolation on(const NotePart& frame, Bytes part);
  ProtocolViolation on_whole_note(Bytes note);
  void on(const Sent& frame);
  void on(const Withdraw& frame);

  /// Memory for a message's payload, within the limit that the settings give.
  [[nodiscard]] Result<Block> allocate_for(const InboundMessage& message) const;
  /// Tells the sender of an announced message its fate, unless it has been told or has given up.
  void send_receipt(InboundMessage& message, Receipt::Fate fate, Protocol protocol, RouteId route);
  /// Sends the receipt, deletes the message and refunds its credit.
  void release(InboundMessage& message, Receipt::Fate fate, Protocol protocol = Protocol::eager, RouteId route = 0);
  /// Returns a message that a receive has let go of to its place in the queue.
  [[gnu::noinline]] void put_back(InboundMessage& message);

  /// A receive from any source has matched a message from here, and waits for its payload.
  void watch_sender() { silence_.on_match(); }
  /// Hides all tagged messages from the receives from any source, until the sender answers again.
  void set_aside() noexcept;

  /// Refuses the announced messages that nothing receives, now and later, so that their sender can finish closing.
  void refuse_announcements();
  void end(const Error& cause);

  /// The tagged and active messages that have been handed over.
  [[nodiscard]] Volume received() const noexcept {
    return {received_.operations + delivered_.operations, received_.bytes + delivered_.bytes};
  }
  /// Whether many have been since this was last asked.
  bool has_delivered_stream() noexcept {
    const std::uint64_t so_far = received().operations;
    return so_far - std::exchange(received_when_asked_, so_far) >= 32;
  }
  [[nodiscard]] bool empty() const noexcept { return is_empty(messages_); }
  /// About how much memory its messages take.
  [[nodiscard]] std::uint64_t bytes_held() const noexcept {
    return message_credit_.held * bytes_per_message_credit + byte_credit_.held + note_credit_.held;
  }

  alignas(cache_line) MatchQueue tags{MatchScope::source};
  MatchQueue notes{MatchScope::source};
  ActiveMessages::FetchTurn fetch_turn;

 private:
  /// One kind of credit. What the sender has spent is either held by a waiting message, or owed to the sender.
  struct Account {
    std::uint64_t limit;
    std::uint64_t batch;
    std::uint64_t held = 0;
    std::uint64_t owed = 0;

    [[nodiscard]] std::uint64_t spent() const noexcept { return held + owed; }
  };

  /// Has the lane compare the next frame with the head that a sender would have made, and take it if they agree.
  [[gnu::always_inline]] bool take_short(const TagFilter& filter, const LocalBytes& buffer, Tag& tag,
                                         std::size_t& size) noexcept {
    const auto wanted = std::bit_cast<FrameChannel::ShortHead>(eager_head(Space::tag, filter.tag, {}));
    const FrameChannel::ShortReceived received =
        lane_.try_receive_short(wanted, filter.mask, {buffer.data, buffer.size});
    tag = Tag{received.second_word};
    size = received.size;
    return received.is_taken;
  }
  /// Whether the next frame in the lane is a tagged message that fits the filter.
  [[gnu::always_inline]] bool peek(const TagFilter& filter, EagerMessage& message) {
    if (peer_.loop().in_turn()) return false;  // The lane may be in the middle of delivering that frame.
    const Bytes frame = lane_.peek_frame();
    return is_eager(frame) && parse_eager(frame, message) == nullptr && message.space == Space::tag &&
           filter.fits(message.tag);
  }
  /// A message that went straight to its receiver held no memory, so the sender's credit needs no check.
  void count_delivered(std::size_t size) {
    delivered_.count(size);
    if (delivered_.operations >= settle_at_.operations || delivered_.bytes >= settle_at_.bytes) [[unlikely]]
      settle();
  }
  /// Moves `delivered_` into the accounts, returns credit if that is due, and works out when it next will be.
  [[gnu::noinline]] void settle();
  /// On a long link the credit has to cover what is received in a round trip. Returns by how much it has grown.
  std::uint64_t grow_byte_credit() noexcept;
  [[nodiscard]] std::uint64_t credits_for(std::size_t header_size) const noexcept {
    return message_charge(header_size, message_credit_.limit);
  }
  ProtocolViolation charge(Account& account, std::uint64_t bytes, std::size_t header_size = 0);
  void refund(Account& account, std::uint64_t bytes, std::size_t header_size);

  [[nodiscard]] Block copy_out(Bytes bytes) const;
  InboundMessage& keep(Space space, std::uint64_t tag, std::uint64_t size, std::uint16_t header_size, Block bytes);
  void offer(InboundMessage& message);
  void match_or_queue(InboundMessage& message);
  void look_for_stall();
  void bring_back();
  void refuse_if_waiting(InboundMessage& message);
  void revoke(InboundMessage& message, const Error& cause, bool has_written);
  [[nodiscard]] InboundMessage* find(std::uint64_t send_id) const noexcept;
  void forget_sender(InboundMessage& message) noexcept;

  alignas(cache_line) PeerServices& peer_;
  FrameChannel& lane_;
  TransferRouter& router_;
  MessageDispatcher& dispatcher_;
  // The messages that went straight to their receivers since the last `settle`, and how many make the next one due.
  alignas(cache_line) Volume delivered_;
  Volume settle_at_;
  bool expects_short_ = false;  // The last message that `peek` found was short, so asking for another may pay.
  bool is_set_aside_ = false;
  Volume received_;  // Without `delivered_`.
  std::uint64_t received_when_asked_ = 0;
  Account message_credit_;
  Account byte_credit_;
  Account note_credit_;
  RoundTripVolume consumed_;
  Block partial_note_;  // The note whose parts are arriving, of which `note_received_` bytes are here.
  std::size_t note_received_ = 0;
  bool is_refusing_ = false;
  bool has_had_burst_ = false;
  List<InboundMessage> messages_;
  PoolVector<InboundMessage*> announced_;  // By the index in the sender's id.
  SilenceWatch silence_{peer_, Callback::to<&Inbox::look_for_stall>(this), Callback::to<&Inbox::bring_back>(this)};
};

}  // namespace weft::detail
