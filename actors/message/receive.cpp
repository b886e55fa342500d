// The operations that wait in a matcher.
#include "actors/message/receive.hpp"

#include "actors/message/rendezvous_receive.hpp"
#include "actors/worker/peer.hpp"
#include "actors/worker/worker_core.hpp"
#include "transports/shm/frame_pipe.hpp"

namespace weft::detail {
namespace {

Message message_of(const InboundMessage& arrival) { return {arrival.peer.handle(), Tag{arrival.tag}, arrival.size}; }

/// From any thread, which must hold a handle of the sender until this returns.
void discard(InboundMessage& arrival) {
  run_after_earlier_posts(arrival.peer.executor,
                          [&arrival] { arrival.peer.inbox.release(arrival, Receipt::Fate::discarded); });
}

/// Waits for a match. What happens then is up to the class below.
template <class T>
class Matching : public Operation<T>, public PostedReceive {
 protected:
  Matching(WorkerCore& worker, Matcher& matcher, Tag tag, std::uint64_t mask, const Endpoint& source)
      : Operation<T>(*worker.executor), worker_(worker), matcher_(matcher), source_(source) {
    selector = {tag.value, mask, Peer::of(source)};
  }

  [[gnu::always_inline]] void start() override {
    matcher_.number(*this);
    wait();
  }

  [[gnu::cold, gnu::noinline]] void give_up_at_once() {
    give_up(worker_.is_stopping() ? WorkerCore::destroyed() : selector.source->why_not_open());
  }

  [[gnu::always_inline]] void wait() {
    if (InboundMessage* arrival = matcher_.take_arrival(selector)) {
      if (!take(*arrival)) arrival->peer.inbox.put_back(*arrival);
      return;
    }
    if (worker_.is_stopping() || (selector.source != nullptr && selector.source->has_ended())) [[unlikely]]
      return give_up_at_once();
    try {
      matcher_.post(*this);
    } catch (const std::bad_alloc&) {
      give_up(Error::from_current_exception());
    }
  }

  void stop(Errc reason) override {
    matcher_.unpost(*this);
    give_up(this->stopped(reason));
  }

  [[gnu::noinline]] void give_up(const Error& cause) override {
    Error named = this->error(cause);
    source_ = {};
    this->finish_with(std::move(named));
  }

  /// The source's handle: the one that the caller gave, if that saves making another.
  Endpoint handle_of(Peer& peer) { return source_ ? std::move(source_) : peer.handle(); }

  [[nodiscard]] std::string describe() const override {
    std::string text = selector.is_exact() ? concat("receive of tag ", selector.tag) : "receive";
    return selector.source != nullptr ? concat(text, " from ", selector.source->name) : text;
  }

  WorkerCore& worker_;
  Matcher& matcher_;
  Endpoint source_;
};

/// Moves a matched message's payload into a buffer.
template <class T>
class Landing : public Matching<T>, RendezvousReceive::Owner {
 protected:
  Landing(WorkerCore& worker, Tag tag, std::uint64_t mask, const Endpoint& source, const LocalBytes& buffer)
      : Matching<T>(worker, worker.tags, tag, mask, source), buffer_(buffer) {}

  /// The payload is in the buffer, as far as it fits.
  virtual void complete(Peer& source, std::uint64_t tag, std::uint64_t size, MetricsRow& row) = 0;

  [[gnu::always_inline]] void start() override {
    begin_metering();
    Matching<T>::start();
  }
  void begin_metering() { watch_ = this->worker_.metrics.begin(OperationKind::receive, 0); }

  void finish_with(Error cause) noexcept override {
    if (!this->is_rejected()) {
      Peer* source = blamed_ != nullptr ? blamed_ : this->selector.source;
      (source != nullptr ? source->metrics : this->worker_.metrics)
          .fail(OperationKind::receive, failed_in_, watch_, cause);
    }
    Matching<T>::finish_with(std::move(cause));
  }

  [[gnu::noinline]] void land(InboundMessage& arrival) {
    if (arrival.failure)
      return on_not_landed(arrival, Error{arrival.failure}, true, arrival.peer.metrics.of(OperationKind::receive));
    if (arrival.has_payload && (buffer_.gpu() == nullptr || arrival.size == 0)) {
      const std::uint64_t size = std::min<std::uint64_t>(buffer_.size, arrival.size);
      copy_bytes(buffer_.data, arrival.payload().data(), size);
      MetricsRow& row = arrival.peer.metrics.usual(OperationKind::receive);
      row.bytes += size;
      return on_landed(arrival, Protocol::eager, row);
    }
    arrival_ = &arrival;
    matched_at_ = this->matcher_.matches();
    // A receive's size is not known when its watch would start, but large messages tend to come in runs.
    if (arrival.size >= PeerMetrics::always_timed_from)
      this->worker_.metrics.sampler_of(OperationKind::receive).pick_next();
    try {
      RendezvousReceive::start(arrival, buffer_, *this, OperationKind::receive);
    } catch (const std::bad_alloc&) {
      arrival.peer.loop.break_down();
      if (arrival.receiving != nullptr) return;  // The end of the connection finds it there.
      on_not_landed(arrival, Error::from_current_exception(), true, arrival.peer.metrics.usual(OperationKind::receive));
    }
  }

  void stop(Errc reason) override {
    is_stopping_ = true;
    if (arrival_ == nullptr) return Matching<T>::stop(reason);
    arrival_->receiving->stop(this->stopped(
        reason, is_claimed_ ? "The claimed message was discarded." : "The message stays for the next receive."));
  }

  void give_up(const Error& cause) override {
    buffer_ = {};
    Matching<T>::give_up(cause);
  }

  HeldBytes buffer_;
  InboundMessage* arrival_ = nullptr;
  Stopwatch watch_;
  Peer* blamed_ = nullptr;  ///< The sender, if its message is why this fails.
  MetricsRow* failed_in_ = nullptr;
  bool is_claimed_ = false;

 private:
  void on_landed(InboundMessage& arrival, Protocol protocol, MetricsRow& row) override {
    arrival_ = nullptr;
    Peer& source = arrival.peer;
    const std::uint64_t tag = arrival.tag;
    const std::uint64_t size = arrival.size;
    source.inbox.release(arrival, Receipt::Fate::received, protocol);
    complete(source, tag, size, row);
  }

  void on_not_landed(InboundMessage& arrival, const Error& cause, bool is_buffer_untouched, MetricsRow& row) override {
    arrival_ = nullptr;
    Peer& source = arrival.peer;
    // If its sender took the message back before a byte moved, and no other receive has been served since, then
    // waiting on is the same as if the message had never come.
    const bool may_wait_on = code_of(cause) == Errc::withdrawn && is_buffer_untouched && !is_claimed_ &&
                             !is_stopping_ && matched_at_ == this->matcher_.matches();
    if (is_claimed_) {
      source.inbox.release(arrival, Receipt::Fate::discarded);
    } else {
      source.inbox.put_back(arrival);
    }
    if (may_wait_on) return this->wait();
    ++source.metrics.errors;
    blamed_ = &source;
    failed_in_ = &row;
    give_up(cause);
  }

  bool is_stopping_ = false;
  std::uint64_t matched_at_ = 0;
};

class Receive final : public Landing<Message> {
 public:
  Receive(WorkerCore& worker, Tag tag, std::uint64_t mask, const Endpoint& source, const LocalBytes& buffer)
      : Landing(worker, tag, mask, source, buffer) {
    has_buffer = buffer_.gpu() == nullptr;
  }
  /// For a claimed message, which is now this receive's. The source keeps it alive.
  Receive(WorkerCore& worker, Claim claim, const LocalBytes& buffer)
      : Receive(worker, claim.message().tag, Match::all_bits, claim.message().source, buffer) {
    arrival_ = std::exchange(Internals::arrival(claim), nullptr);
    is_claimed_ = true;
  }

  [[gnu::always_inline]] void start() override {
    if (is_claimed_) [[unlikely]] {
      begin_metering();
      return land(*std::exchange(arrival_, nullptr));
    }
    Landing::start();
  }

 private:
  void finish_with(Error cause) noexcept override {
    if (arrival_ != nullptr) discard(*std::exchange(arrival_, nullptr));  // It was claimed, but this never started.
    Landing::finish_with(std::move(cause));
  }

  [[gnu::flatten]] void deliver(Peer& source, std::uint64_t tag, Bytes payload) override {
    const std::size_t size = std::min(payload.size(), buffer_.size);
    MetricsRow& row = source.metrics.usual(OperationKind::receive);
    row.bytes += size;
    copy_payload(buffer_.data, payload.data(), size, {.claims_source = source.has_shared_frames});
    complete(source, tag, payload.size(), row);
  }

  /// An answer that comes at once is awaited in its lane, which spares it the way through the loop and back.
  [[gnu::flatten]] void hasten() override {
    if (!has_buffer || ThisThread::is_held() || ThisThread::has_continuations()) return;
    const Executor::Entry entry{executor_};
    if (!entry || !is_linked()) return;
    Peer* peer = selector.source != nullptr ? selector.source : worker_.last_sender;
    if (peer == nullptr || peer->frame_pipe == nullptr || !peer->frame_pipe->awaits_answer() ||
        peer->loop.is_tending_due())
      return;
    Bytes bytes = peer->frame_pipe->await_answer();
    Eager frame;
    if (!take_front(bytes, frame) || !frame.is_plain_tagged() || matcher_.find_receive(frame.tag, peer) != this) return;
    peer->frame_pipe->skip_answer();
    matcher_.take_receive(*this);
    try {
      deliver(*peer, frame.tag, bytes);
      peer->inbox.count_delivered(bytes.size());
    } catch (const std::exception&) {  // As in a turn.
      peer->loop.break_down();
    }
  }

  bool take(InboundMessage& arrival) override {
    land(arrival);
    return true;
  }

  void complete(Peer& source, std::uint64_t tag, std::uint64_t size, MetricsRow& row) override {
    if (size > buffer_.size) [[unlikely]]
      return truncated(source, size, row);
    row.succeed(watch_, size);
    buffer_.release();
    finish({handle_of(source), Tag{tag}, size});
  }

  [[gnu::cold, gnu::noinline]] void truncated(Peer& source, std::uint64_t size, MetricsRow& row) {
    blamed_ = &source;
    failed_in_ = &row;
    ++source.metrics.errors;
    Error cause = or_out_of_memory([&] {
      return Error{Errc::truncated,
                   concat(describe(), ": the message from ", source.name, " has ", size, " bytes, but the buffer only ",
                          buffer_.size, ". The rest is lost. Use a larger buffer, or claim the message first."),
                   size};
    });
    buffer_ = {};
    source_ = {};
    finish_with(std::move(cause));
  }
};

class AllocatingReceive final : public Landing<OwnedMessage> {
 public:
  AllocatingReceive(WorkerCore& worker, const Match& match)
      : Landing(worker, match.tag, match.mask, match.source, {}) {}

 private:
  struct Storage final : Counted {
    Block block;
  };

  [[nodiscard]] bool has_pooled_buffer() const noexcept override { return true; }

  bool take(InboundMessage& arrival) override {
    Result<Block> block = worker_.allocate_for(arrival);
    if (!block) {
      const Error cause = error(code_of(block.failure()), block.message(), " It stays for the next receive.");
      blamed_ = &arrival.peer;
      source_ = {};
      finish_with(or_out_of_memory([&] { return Error{code_of(cause), cause.message(), arrival.size}; }));
      return false;
    }
    storage_->block = std::move(*block);
    buffer_ = HeldBytes{{storage_->block.data(), storage_->block.size(), nullptr}};
    land(arrival);
    return true;
  }

  void complete(Peer& source, std::uint64_t tag, std::uint64_t size, MetricsRow& row) override {
    row.succeed(watch_, size);
    const Ref<Storage> storage = std::move(storage_);
    finish({{handle_of(source), Tag{tag}, size}, storage->block.bytes(), Ref<Counted>{storage.get()}});
  }

  Ref<Storage> storage_{new Storage};  // From the start: once the message is taken, failing would lose it.
};

class Claiming final : public Matching<Claim> {
 public:
  Claiming(WorkerCore& worker, const Match& match)
      : Matching(worker, worker.tags, match.tag, match.mask, match.source) {}

 private:
  bool take(InboundMessage& arrival) override {
    Claim claim = claim_for(arrival);
    source_ = {};
    finish(std::move(claim));
    return true;
  }
};

class NoteWait final : public Matching<Note> {
 public:
  explicit NoteWait(WorkerCore& worker) : Matching(worker, worker.notes, Tag{}, Match::all_bits, {}) {}

 private:
  bool take(InboundMessage& arrival) override {
    Note note;
    try {
      Internals::note(note) = NoteBytes{arrival.carried()};
    } catch (const std::bad_alloc&) {
      give_up(Error::from_current_exception());
      return false;
    }
    MetricsRow& row = arrival.peer.metrics.usual(OperationKind::note);
    row.succeed_in_call(row.is_due() ? row.begin_in_call() : Stopwatch{}, arrival.size);
    note.source = arrival.peer.handle();
    arrival.peer.inbox.release(arrival, Receipt::Fate::received);
    finish(std::move(note));
    return true;
  }
  [[nodiscard]] std::string describe() const override { return "next_note"; }
};

class Probe final : public Matching<std::optional<Message>> {
 public:
  Probe(WorkerCore& worker, const Match& match) : Matching(worker, worker.tags, match.tag, match.mask, match.source) {}

 private:
  void start() override {
    if (InboundMessage* arrival = matcher_.find_arrival(selector); arrival != nullptr && take(*arrival)) return;
    source_ = {};
    finish(std::nullopt);
  }
  bool take(InboundMessage& arrival) override {
    Message message = message_of(arrival);
    source_ = {};
    finish(std::move(message));
    return true;
  }
};

bool is_foreign(const WorkerCore& worker, const Endpoint& source) noexcept {
  return source && &Peer::of(source)->worker != &worker;
}

[[gnu::cold, gnu::noinline]] Error foreign_source() {
  return make_error(Errc::invalid_argument, "receive: the source is an endpoint of another worker");
}

template <class Kind>
Future<typename Kind::Value> launch_matching(WorkerCore& worker, const Match& match) {
  if (is_foreign(worker, match.source)) return Future<typename Kind::Value>{foreign_source()};
  return launch<Kind>(*worker.executor, worker, match);
}

[[gnu::noinline]] void copy_timed(MetricsRow& row, std::byte* buffer, Bytes payload, CopyStyle style) {
  const Stopwatch watch = row.begin_in_call();
  copy_payload(buffer, payload.data(), payload.size(), style);
  row.succeed_in_call(watch, payload.size());
}

/// If the next frame in the lane is the very message, the receive finishes inside its call.
/// Returns the sender, or null. Only on the worker.
[[gnu::always_inline]] inline Peer* take_from_lane(WorkerCore& worker, const TagFilter& selector,
                                                   const LocalBytes& buffer, Tag& tag, std::size_t& size) {
  Peer* peer = selector.source != nullptr ? selector.source : worker.last_sender;
  if (worker.tags.has_receives() || peer == nullptr || peer->has_ended() || peer->loop.in_turn() ||
      worker.tags.find_arrival(selector) != nullptr) {
    return nullptr;
  }
  Bytes bytes = peer->frames().peek_frame();
  Eager frame;
  if (!take_shared(bytes, frame) || !frame.is_plain_tagged() || !selector.fits(frame.tag, peer) ||
      bytes.size() > buffer.size || !worker.may_take_directly(bytes.size()))
    return nullptr;
  MetricsRow& row = peer->metrics.usual(OperationKind::receive);
  const CopyStyle style{.claims_source = peer->has_shared_frames};
  if (row.is_due()) [[unlikely]] {
    copy_timed(row, buffer.data, bytes, style);
  } else {
    row.count(bytes.size());
    copy_payload(buffer.data, bytes.data(), bytes.size(), style);
  }
  peer->frames().skip_frame();
  worker.tags.count_match();
  peer->inbox.count_delivered(bytes.size());
  tag = Tag{frame.tag};
  size = bytes.size();
  return peer;
}

template <class T = Message>
[[gnu::cold, gnu::noinline]] Future<T> refuse_receive(WorkerCore& worker, Error cause) {
  return Future<T>{worker.metrics.refuse(*worker.executor, OperationKind::receive, std::move(cause))};
}

[[gnu::cold, gnu::noinline]] Future<Message> bad_buffer(WorkerCore& worker, const Error& cause) {
  return refuse_receive(worker, blame("receive", "the buffer", cause));
}

[[gnu::noinline]] Future<Message> receive_on_gpu(WorkerCore& worker, Tag tag, std::uint64_t mask,
                                                 const Endpoint& source, LocalBytes bytes) {
  Ref<RegionState> keeper;
  if (const Error error = locate_on_gpu(bytes, worker.domain, keeper)) return bad_buffer(worker, error);
  return launch<Receive>(*worker.executor, worker, tag, mask, source, bytes);
}

}  // namespace

Claim claim_for(InboundMessage& arrival) {
  Claim claim;
  Internals::message(claim) = message_of(arrival);
  Internals::arrival(claim) = &arrival;
  return claim;
}

[[gnu::noinline, gnu::flatten]] Future<Message> receive(WorkerCore& worker, Tag tag, std::uint64_t mask,
                                                        const Endpoint& source, const MutableBuffer& buffer) {
  LocalBytes bytes;
  if (!resolve(buffer, true, bytes)) return bad_buffer(worker, why_unusable(buffer));
  if (is_foreign(worker, source)) return refuse_receive(worker, foreign_source());
  if (!is_on_host(bytes)) [[unlikely]]
    return receive_on_gpu(worker, tag, mask, source, bytes);
  const Executor::Entry entry{*worker.executor};
  if (entry) [[likely]] {
    Tag found;
    std::size_t size = 0;
    if (Peer* sender = take_from_lane(worker, {tag.value, mask, Peer::of(source)}, bytes, found, size))
      return Future<Message>{std::in_place, {sender->handle(), found, size}};
  }
  return launch<Receive>(entry, worker, tag, mask, source, bytes);
}

Future<Message> receive_claimed(WorkerCore& worker, Claim& claim, const MutableBuffer& buffer) {
  if (Internals::arrival(claim) == nullptr) {
    return refuse_receive(worker,
                          make_error(Errc::invalid_argument, "receive: the claim is empty, or was received already"));
  }
  LocalBytes bytes;
  if (!resolve(buffer, true, bytes)) return bad_buffer(worker, why_unusable(buffer));
  if (is_foreign(worker, claim.message().source)) return refuse_receive(worker, foreign_source());
  Ref<RegionState> keeper;
  if (const Error error = is_on_host(bytes) ? Error{} : locate_on_gpu(bytes, worker.domain, keeper))
    return bad_buffer(worker, error);
  return launch<Receive>(*worker.executor, worker, std::move(claim), bytes);
}

Future<OwnedMessage> receive_allocating(WorkerCore& worker, const Match& match) {
  if (is_foreign(worker, match.source)) return refuse_receive<OwnedMessage>(worker, foreign_source());
  return launch<AllocatingReceive>(*worker.executor, worker, match);
}
Future<Claim> claim(WorkerCore& worker, const Match& match) { return launch_matching<Claiming>(worker, match); }
Future<std::optional<Message>> probe(WorkerCore& worker, const Match& match) {
  return launch_matching<Probe>(worker, match);
}
Future<Note> next_note(WorkerCore& worker) { return launch<NoteWait>(*worker.executor, worker); }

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
