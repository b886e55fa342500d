// A receive tries `Inbox::try_now`, and otherwise becomes an operation: posted -> landing -> done. Claims, probes and
// waits for a note are operations that end at the match.
#include "actors/message/receive.hpp"

#include "engine/runtime/operation.hpp"
#include "engine/support/assert.hpp"

namespace weft::detail {
namespace {

Message message_of(const InboundMessage& message) {
  return {message.inbox.peer().handle(), Tag{message.tag}, message.size};
}

/// Any thread may call, but must hold a handle of the sender until this returns.
void discard(InboundMessage& message) {
  run_after_earlier_posts(message.inbox.peer().executor,
                          [&message] { message.inbox.release(message, Receipt::Fate::discarded); });
}

/// Waits in a matcher until `take` is given a message.
template <class T>
class MatchOperation : public Operation<T>, public PostedReceive {
 public:
  MatchOperation(MessageDispatcher& dispatcher, const TagFilter& wanted, const Endpoint& source)
      : Operation<T>(dispatcher.executor), dispatcher_(dispatcher), source_(source) {
    // One wide load of fields that the caller has just stored one by one would stall the processor.
    filter = {wanted.tag, wanted.mask, wanted.source};
  }

 protected:
  static constexpr bool is_for_note = std::is_same_v<T, Note>;
  [[nodiscard]] Matcher& matcher() const noexcept { return is_for_note ? dispatcher_.notes : dispatcher_.tags; }
  [[nodiscard]] MatchQueue& queue() const noexcept {
    if (filter.source == nullptr) return matcher().from_any;
    return is_for_note ? filter.source->notes : filter.source->tags;
  }

  [[gnu::always_inline]] void start() override {
    matcher().number(*this);
    match_or_post();
  }

  [[gnu::always_inline]] void match_or_post() {
    if (InboundMessage* message = queue().find_message(filter)) {
      message->dequeue();
      matcher().on_match(message->tag);
      if (!take(*message)) message->inbox.put_back(*message);
      return;
    }
    if (dispatcher_.stop_cause() ||
        (filter.source != nullptr ? filter.source->peer().has_ended() : !matcher().untold.empty())) [[unlikely]]
      return give_up_at_once();
    try {
      queue().post(*this);
    } catch (const std::bad_alloc&) {
      give_up(Error::from_current_exception());
    }
  }

  void stop(Errc reason) override {
    queue().unpost(*this);
    give_up(this->stopped(reason));
  }

  [[gnu::noinline]] void give_up(const Error& cause) override { fail_with(this->error(cause)); }

  // A future that the caller keeps must not keep the connection open.
  void hand_over(T outcome) {
    source_ = {};
    this->finish(std::move(outcome));
  }
  void fail_with(Error named) {
    source_ = {};
    this->finish_with(std::move(named));
  }

  /// A handle of the sender. It reuses the caller's if there is one, which saves two atomic operations.
  Endpoint handle_of(PeerServices& sender) { return source_ ? std::move(source_) : sender.handle(); }

  [[nodiscard]] std::string describe() const override {
    std::string text = filter.is_exact() ? concat("receive of tag ", filter.tag) : "receive";
    return filter.source != nullptr ? concat(text, " from ", filter.source->peer().name) : text;
  }

  MessageDispatcher& dispatcher_;
  Endpoint source_;

 private:
  [[gnu::cold, gnu::noinline]] void give_up_at_once() {
    if (dispatcher_.stop_cause()) return give_up(dispatcher_.stop_cause());
    give_up(filter.source != nullptr ? filter.source->peer().why_not_open() : matcher().untold.take());
  }
};

/// Moves a matched message's payload into a buffer.
template <class T>
class PayloadReceive : public MatchOperation<T>, RendezvousReceive::Owner {
 protected:
  enum class State : std::uint8_t {
    posted,
    claimed,   ///< It was made with `message_`, and has not started.
    landing,   ///< A `RendezvousReceive` fetches the payload of `message_`.
    yielding,  ///< The sender is silent, so it takes another peer's message once the buffer is free.
    stopping,  ///< It was stopped while landing, and waits until the buffer is free.
  };

  PayloadReceive(MessageDispatcher& dispatcher, const TagFilter& wanted, const Endpoint& source,
                 const LocalBytes& buffer)
      : MatchOperation<T>(dispatcher, wanted, source), buffer_(buffer) {}

  /// The payload is in the buffer, as far as it fits.
  virtual void complete(PeerServices& sender, std::uint64_t tag, std::uint64_t size, MetricsRow& row) = 0;

  [[gnu::always_inline]] void start() override {
    watch_ = this->dispatcher_.metrics.begin(OperationKind::receive, 0);
    if (state_ == State::claimed) [[unlikely]]
      return land(*message_);
    MatchOperation<T>::start();
  }

  void finish_with(Error cause) noexcept override {
    if (state_ == State::claimed) discard(*message_);
    if (!this->is_rejected()) {
      if (blamed_ == nullptr && this->filter.source != nullptr) blamed_ = &this->filter.source->peer();
      (blamed_ != nullptr ? blamed_->metrics() : this->dispatcher_.metrics)
          .fail(OperationKind::receive, failed_in_, watch_, cause);
    }
    MatchOperation<T>::finish_with(std::move(cause));
  }

  [[gnu::noinline]] void land(InboundMessage& message) {
    WEFT_ASSERT(state_ == State::posted || state_ == State::claimed);
    state_ = State::landing;
    message_ = &message;
    PeerServices& sender = message.inbox.peer();
    MetricsRow& eager_row = sender.metrics().immediate_row(OperationKind::receive);
    if (message.failure) {
      MetricsRow* row = &eager_row;  // It stands in if no memory is left for the right one.
      std::ignore = attempt([&] { row = &sender.metrics().of(OperationKind::receive); });
      return on_not_landed(message, Error{message.failure}, true, *row);
    }
    if (message.has_payload && (buffer_.gpu() == nullptr || message.size == 0)) {
      const std::uint64_t size = std::min<std::uint64_t>(buffer_.size, message.size);
      copy_bytes(buffer_.data, message.payload().data(), size);
      eager_row.bytes += size;
      return on_landed(message, Protocol::eager, eager_row);
    }
    if (sender.metrics().wants_range(watch_)) {
      const MemoryKind here = buffer_.gpu() != nullptr ? MemoryKind::cuda : MemoryKind::heap;
      const RouteChoice& way =
          message.inbox.router().selector().choose(Direction::read, here, message.source.kind, message.size, 1);
      sender.metrics().start_range(OperationKind::receive, watch_, message.size,
                                   message.has_payload ? "" : way.route.name);
    }
    // A receive's size is not known when its watch starts. Large messages tend to come in runs, so the next is timed.
    if (message.size >= PeerMetrics::always_timed_from)
      this->dispatcher_.metrics.sampler_of(OperationKind::receive).pick_next();
    try {
      if (!is_of_claim_) this->matcher().free_to_rematch.post(*this);
      if (this->filter.source == nullptr) message.inbox.watch_sender();
      RendezvousReceive::start(message, buffer_, *this, OperationKind::receive);
    } catch (const std::bad_alloc&) {
      sender.loop().break_down();
      if (message.receiving != nullptr) return;  // The end of the connection will find the rendezvous there.
      on_not_landed(message, Error::from_current_exception(), true, eager_row);
    }
  }

  void stop(Errc reason) override {
    if (state_ == State::posted) return MatchOperation<T>::stop(reason);
    WEFT_ASSERT(state_ == State::landing || state_ == State::yielding);
    state_ = State::stopping;
    message_->receiving->stop(this->stopped(
        reason, is_of_claim_ ? "The claimed message was discarded." : "The message stays for the next receive."));
  }

  void give_up(const Error& cause) override {
    buffer_ = {};
    MatchOperation<T>::give_up(cause);
  }

  /// Has the coming failure counted against the sender, whose message is its cause.
  void blame_sender(PeerServices& sender, MetricsRow& row) noexcept {
    ++sender.metrics().errors;
    blamed_ = &sender;
    failed_in_ = &row;
  }

  HeldBytes buffer_;
  InboundMessage* message_ = nullptr;
  Stopwatch watch_;
  PeerServices* blamed_ = nullptr;
  State state_ = State::posted;
  bool is_of_claim_ = false;

 private:
  /// Leaves `Matcher::free_to_rematch`, and says whether it was still there.
  bool end_freedom_to_rematch() noexcept {
    if (!this->is_linked()) return false;
    this->matcher().free_to_rematch.unpost(*this);
    return true;
  }

  void on_sender_silent() override {
    if (state_ != State::landing || this->filter.source != nullptr || !this->is_linked() || message_->has_payload ||
        !this->matcher().from_any.has_message_from_others(this->filter, message_->inbox))
      return;
    Error silent{Errc::timed_out, "the sender is silent"};
    state_ = State::yielding;
    message_->inbox.set_aside();
    message_->receiving->stop(std::move(silent));
  }

  void on_landed(InboundMessage& message, Protocol protocol, MetricsRow& row) override {
    WEFT_ASSERT(state_ >= State::landing);
    end_freedom_to_rematch();
    Inbox& inbox = message.inbox;
    const std::uint64_t tag = message.tag;
    const std::uint64_t size = message.size;
    inbox.release(message, Receipt::Fate::received, protocol, row.route_id());
    complete(inbox.peer(), tag, size, row);
  }

  void on_not_landed(InboundMessage& message, const Error& cause, bool is_buffer_untouched, MetricsRow& row) override {
    WEFT_ASSERT(state_ >= State::landing);
    Inbox& inbox = message.inbox;
    const bool is_free = end_freedom_to_rematch();
    // If its sender took the message back before a byte moved, waiting on is the same as if it had never come.
    const bool may_wait_on = state_ == State::yielding || (state_ == State::landing && is_free && is_buffer_untouched &&
                                                           code_of(cause) == Errc::withdrawn);
    state_ = State::posted;
    is_of_claim_ ? inbox.release(message, Receipt::Fate::discarded) : inbox.put_back(message);
    // A buffer in which a GPU's copy may still land can take no other message.
    if (may_wait_on && !cause.is_outcome_unknown()) return this->match_or_post();
    blame_sender(inbox.peer(), row);
    give_up(cause);
  }

  MetricsRow* failed_in_ = nullptr;
};

class ReceiveOperation final : public PayloadReceive<Message> {
 public:
  ReceiveOperation(MessageDispatcher& dispatcher, const TagFilter& wanted, const Endpoint& source,
                   const LocalBytes& buffer)
      : PayloadReceive(dispatcher, wanted, source, buffer) {
    has_buffer = buffer_.gpu() == nullptr;
  }
  /// Takes over a claim's message, which the handle of its source keeps alive.
  ReceiveOperation(MessageDispatcher& dispatcher, Claim claim, const LocalBytes& buffer)
      : ReceiveOperation(dispatcher, {claim.message().tag.value, Match::all_bits, &Internals::arrival(claim)->inbox},
                         claim.message().source, buffer) {
    message_ = std::exchange(Internals::arrival(claim), nullptr);
    state_ = State::claimed;
    is_of_claim_ = true;
  }

  using PayloadReceive::start;  // `launch` inlines a start that is public.

 private:
  [[gnu::flatten]] void deliver(Inbox& source, std::uint64_t tag, Bytes payload) override {
    PeerServices& sender = source.peer();
    const std::size_t size = std::min(payload.size(), buffer_.size);
    MetricsRow& row = sender.metrics().immediate_row(OperationKind::receive);
    row.bytes += size;
    copy_message(buffer_.data, payload.first(size), {.claims_source = sender.has_shared_frames});
    dispatcher_.on_copied(size);
    complete(sender, tag, payload.size(), row);
  }

  bool take(InboundMessage& message) override {
    land(message);
    return true;
  }

  void complete(PeerServices& sender, std::uint64_t tag, std::uint64_t size, MetricsRow& row) override {
    if (size > buffer_.size) [[unlikely]]
      return fail_truncated(sender, size, row);
    row.succeed(watch_, size);
    buffer_.release();
    finish({handle_of(sender), Tag{tag}, size});
  }

  [[gnu::cold, gnu::noinline]] void fail_truncated(PeerServices& sender, std::uint64_t size, MetricsRow& row) {
    blame_sender(sender, row);
    Error cause = or_out_of_memory([&] {
      return Error{Errc::truncated,
                   concat(describe(), ": the message from ", sender.name, " has ", size, " bytes, but the buffer only ",
                          buffer_.size, ". The rest is lost. Use a larger buffer, or claim the message first."),
                   size};
    });
    buffer_ = {};
    fail_with(std::move(cause));
  }
};

class AllocatingReceive final : public PayloadReceive<OwnedMessage> {
 public:
  AllocatingReceive(MessageDispatcher& dispatcher, const TagFilter& wanted, const Endpoint& source)
      : PayloadReceive(dispatcher, wanted, source, {}) {}

 private:
  struct Storage final : Counted {
    Block block;
  };

  [[nodiscard]] bool has_pooled_buffer() const noexcept override { return true; }

  bool take(InboundMessage& message) override {
    Result<Block> block = message.inbox.allocate_for(message);
    if (!block) {
      const Error cause = error(code_of(block.failure()), block.message(), " It stays for the next receive.");
      blamed_ = &message.inbox.peer();
      fail_with(or_out_of_memory([&] { return Error{code_of(cause), cause.message(), message.size}; }));
      return false;
    }
    storage_->block = std::move(*block);
    buffer_ = HeldBytes{{storage_->block.data(), storage_->block.size(), nullptr}};
    land(message);
    return true;
  }

  void complete(PeerServices& sender, std::uint64_t tag, std::uint64_t size, MetricsRow& row) override {
    row.succeed(watch_, size);
    const Ref<Storage> storage = std::move(storage_);
    finish({{handle_of(sender), Tag{tag}, size}, storage->block.bytes(), Ref<Counted>{storage.get()}});
  }

  // It is allocated up front, because running out of memory after the match would lose the message.
  Ref<Storage> storage_{new Storage};
};

class ClaimOperation final : public MatchOperation<Claim> {
 public:
  using MatchOperation::MatchOperation;

 private:
  bool take(InboundMessage& message) override {
    hand_over(claim_for(message));
    return true;
  }
};

class NoteWait final : public MatchOperation<Note> {
 public:
  using MatchOperation::MatchOperation;

 private:
  bool take(InboundMessage& message) override {
    Note note;
    try {
      Internals::note(note) = NoteBytes{message.carried()};
    } catch (const std::bad_alloc&) {
      give_up(Error::from_current_exception());
      return false;
    }
    MetricsRow& row = message.inbox.peer().metrics().immediate_row(OperationKind::note);
    row.succeed_in_call(row.begin_in_call(), message.size);
    note.source = message.inbox.peer().handle();
    message.inbox.release(message, Receipt::Fate::received);
    hand_over(std::move(note));
    return true;
  }
  [[nodiscard]] std::string describe() const override {
    return filter.source != nullptr ? "next_note from " + filter.source->peer().name : "next_note";
  }
};

class ProbeOperation final : public MatchOperation<std::optional<Message>> {
 public:
  using MatchOperation::MatchOperation;

 private:
  void start() override {
    const InboundMessage* message = queue().find_message(filter);
    hand_over(message != nullptr ? std::optional{message_of(*message)} : std::nullopt);
  }
  bool take(InboundMessage& /*message*/) override { return false; }  // It is never posted.
};

bool is_foreign(const MessageDispatcher& dispatcher, const Inbox* source) noexcept {
  return source != nullptr && &source->dispatcher() != &dispatcher;
}

[[gnu::cold, gnu::noinline]] Error foreign_source() {
  return make_error(Errc::invalid_argument, "receive: the source is an endpoint of another worker");
}

template <class Kind>
Future<typename Kind::Value> launch_match(MessageDispatcher& dispatcher, const TagFilter& filter,
                                          const Endpoint& source) {
  if (is_foreign(dispatcher, filter.source)) return Future<typename Kind::Value>{foreign_source()};
  return launch<Kind>(dispatcher.executor, dispatcher, filter, source);
}

template <class T = Message>
[[gnu::cold, gnu::noinline]] Future<T> refuse_receive(MessageDispatcher& dispatcher, Error cause) {
  return Future<T>{dispatcher.metrics.refuse(dispatcher.executor, OperationKind::receive, std::move(cause))};
}

/// Checks the arguments of a receive that is not into host memory, or is not sound, and launches it if they are good.
template <class... Arguments>
[[gnu::noinline]] Future<Message> check_and_launch(MessageDispatcher& dispatcher, const Inbox* source,
                                                   const MutableBuffer& buffer, Arguments&&... arguments) {
  LocalBytes bytes;
  if (!resolve(buffer, true, bytes))
    return refuse_receive(dispatcher, blame("receive", "the buffer", why_unusable(buffer)));
  if (is_foreign(dispatcher, source)) return refuse_receive(dispatcher, foreign_source());
  Ref<RegionState> keeper;
  if (const Error error = is_on_host(bytes) ? Error{} : locate_on_gpu(bytes, dispatcher.domain, keeper))
    return refuse_receive(dispatcher, blame("receive", "the buffer", error));
  return launch<ReceiveOperation>(dispatcher.executor, dispatcher, std::forward<Arguments>(arguments)..., bytes);
}

}  // namespace

Claim claim_for(InboundMessage& message) {
  Claim claim;
  Internals::message(claim) = message_of(message);
  Internals::arrival(claim) = &message;
  return claim;
}

[[gnu::noinline, gnu::flatten]] Future<Message> receive(MessageDispatcher& dispatcher, const TagFilter& filter,
                                                        const Endpoint& source, const MutableBuffer& buffer) {
  LocalBytes bytes;
  if (!resolve(buffer, true, bytes) || !is_on_host(bytes) || is_foreign(dispatcher, filter.source)) [[unlikely]]
    return check_and_launch(dispatcher, filter.source, buffer, filter, source);
  const Executor::Entry entry{dispatcher.executor};
  if (entry) [[likely]] {
    Inbox* inbox = dispatcher.likely_sender(filter);
    Tag tag;
    std::size_t size = 0;
    if (inbox != nullptr && inbox->try_now(entry, filter, bytes, tag, size))
      return Future<Message>{std::in_place, {inbox->peer().handle(), tag, size}};
    dispatcher.warm(bytes);
  }
  return launch<ReceiveOperation>(entry, dispatcher, filter, source, bytes);
}

Future<Message> receive_claimed(MessageDispatcher& dispatcher, Claim& claim, const MutableBuffer& buffer) {
  const InboundMessage* message = Internals::arrival(claim);
  if (message == nullptr)
    return refuse_receive(dispatcher,
                          make_error(Errc::invalid_argument, "receive: the claim is empty, or was received already"));
  return check_and_launch(dispatcher, &message->inbox, buffer, std::move(claim));
}

Future<OwnedMessage> receive_allocating(MessageDispatcher& dispatcher, const TagFilter& filter,
                                        const Endpoint& source) {
  if (is_foreign(dispatcher, filter.source)) return refuse_receive<OwnedMessage>(dispatcher, foreign_source());
  return launch<AllocatingReceive>(dispatcher.executor, dispatcher, filter, source);
}

Future<Claim> claim(MessageDispatcher& dispatcher, const TagFilter& filter, const Endpoint& source) {
  return launch_match<ClaimOperation>(dispatcher, filter, source);
}

Future<std::optional<Message>> probe(MessageDispatcher& dispatcher, const TagFilter& filter, const Endpoint& source) {
  return launch_match<ProbeOperation>(dispatcher, filter, source);
}

Future<Note> next_note(MessageDispatcher& dispatcher, Inbox* from, const Endpoint& source) {
  return launch_match<NoteWait>(dispatcher, {0, Match::all_bits, from}, source);
}

}  // namespace weft::detail

namespace weft {

Claim& Claim::operator=(Claim&& other) noexcept {
  Claim taken{std::move(other)};
  std::swap(message_, taken.message_);
  std::swap(arrival_, taken.arrival_);
  return *this;
}

Claim::~Claim() {
  if (arrival_ != nullptr) detail::discard(*arrival_);
}

}  // namespace weft
