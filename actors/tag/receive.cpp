// The operations that wait in a matcher.
#include "actors/tag/receive.hpp"

#include "actors/peer/peer.hpp"
#include "actors/tag/rendezvous_receive.hpp"
#include "actors/worker/worker_core.hpp"

namespace weft::detail {
namespace {

Message message_of(const Arrival& arrival) { return {arrival.peer.handle(), Tag{arrival.tag}, arrival.size}; }

/// Waits for a match. What happens then is up to the class below.
template <class T>
class Matching : public Operation<T>, public Posted {
 protected:
  Matching(WorkerCore& worker, Matcher& matcher, Tag tag, std::uint64_t mask, const Endpoint& source)
      : Operation<T>(*worker.executor), worker_(worker), matcher_(matcher), source_(source) {
    selector = {tag.value, mask, Internals::peer(source).get()};
  }

  void start() override {
    matcher_.number(*this);
    wait();
  }

  void wait() {
    if (Arrival* arrival = matcher_.take_arrival(selector)) return take(*arrival);
    if (worker_.is_stopping()) return give_up(WorkerCore::destroyed());
    if (selector.source != nullptr) {
      if (selector.source->has_ended()) return give_up(selector.source->why_not_open());
      selector.source->inbox.receives.push_back(*this);
    }
    matcher_.post(*this);
  }

  void stop(Errc reason) override {
    unpost();
    give_up(this->stopped(reason));
  }

  void give_up(const Error& cause) override {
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
  using Matching<T>::Matching;

  /// The payload is in the buffer, as far as it fits.
  virtual void complete(Peer& source, std::uint64_t tag, std::uint64_t size) = 0;

  void land(Arrival& arrival) {
    if (arrival.failure) return on_not_landed(arrival, Error{arrival.failure}, true);
    if (arrival.has_payload) {
      copy_bytes(buffer_.data, arrival.payload().data(), std::min<std::uint64_t>(buffer_.size, arrival.size));
      return on_landed(arrival, Protocol::eager);
    }
    arrival_ = &arrival;
    matched_at_ = this->matcher_.matches();
    RendezvousReceive::start(arrival, buffer_, *this);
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
  bool is_claimed_ = false;

 private:
  void on_landed(Arrival& arrival, Protocol protocol) override {
    Peer& source = arrival.peer;
    const std::uint64_t tag = arrival.tag;
    const std::uint64_t size = arrival.size;
    source.inbox.release(arrival, Receipt::Fate::received, protocol);
    complete(source, tag, size);
  }

  void on_not_landed(Arrival& arrival, const Error& cause, bool is_buffer_untouched) override {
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
    ++source.tallies.errors;
    give_up(cause);
  }

  bool is_stopping_ = false;
  Arrival* arrival_ = nullptr;
  std::uint64_t matched_at_ = 0;
};

class Receive : public Landing<Message> {
 public:
  Receive(WorkerCore& worker, Tag tag, std::uint64_t mask, const Endpoint& source, const LocalBytes& buffer)
      : Landing(worker, worker.tags, tag, mask, source) {
    buffer_ = HeldBytes{buffer};
  }

 private:
  bool deliver(Peer& source, std::uint64_t tag, Bytes payload) final {
    copy_small(buffer_.data, payload.first(std::min(payload.size(), buffer_.size)));
    complete(source, tag, payload.size());
    return true;
  }

  void take(Arrival& arrival) final { land(arrival); }

  void complete(Peer& source, std::uint64_t tag, std::uint64_t size) final {
    if (size > buffer_.size) [[unlikely]]
      return truncated(source, size);
    buffer_ = {};
    finish({handle_of(source), Tag{tag}, size});
  }

  [[gnu::cold]] void truncated(Peer& source, std::uint64_t size) {
    ++source.tallies.errors;
    const std::string message =
        concat(describe(), ": the message from ", source.name, " has ", size, " bytes, but the buffer only ",
               buffer_.size, ". The rest is lost. Use a larger buffer, or claim the message first.");
    buffer_ = {};
    source_ = {};
    finish_with({Errc::truncated, message, size});
  }
};

class ClaimedReceive final : public Receive {
 public:
  ClaimedReceive(WorkerCore& worker, Claim claim, const LocalBytes& buffer)
      : Receive(worker, claim.message().tag, Match::all_bits, claim.message().source, buffer),
        claim_(std::move(claim)) {
    is_claimed_ = true;
  }

 private:
  void start() override {
    Arrival& arrival = *std::exchange(Internals::arrival(claim_), nullptr);
    claim_ = {};
    land(arrival);
  }

  Claim claim_;
};

class AllocatingReceive final : public Landing<OwnedMessage> {
 public:
  AllocatingReceive(WorkerCore& worker, const Match& match)
      : Landing(worker, worker.tags, match.tag, match.mask, match.source) {}

 private:
  struct Storage final : Counted {
    Block block;
  };

  void take(Arrival& arrival) override {
    Result<Block> block = worker_.allocate_for(arrival);
    if (!block) {
      const Error cause{code_of(block.failure()), block.message() + " It stays for the next receive.", arrival.size};
      arrival.peer.inbox.put_back(arrival);
      source_ = {};
      return finish_with({code_of(cause), error(cause).message(), cause.real_size()});
    }
    block_ = std::move(*block);
    buffer_ = HeldBytes{{block_.data(), block_.size(), nullptr}};
    land(arrival);
  }

  void complete(Peer& source, std::uint64_t tag, std::uint64_t size) override {
    auto* storage = new Storage;
    storage->block = std::move(block_);
    finish({{handle_of(source), Tag{tag}, size}, storage->block.bytes(), Ref<Counted>{storage}});
  }

  Block block_;
};

class Claiming final : public Matching<Claim> {
 public:
  Claiming(WorkerCore& worker, const Match& match)
      : Matching(worker, worker.tags, match.tag, match.mask, match.source) {}

 private:
  void take(Arrival& arrival) override {
    Claim claim = claim_for(arrival);
    source_ = {};
    finish(std::move(claim));
  }
};

class NoteWait final : public Matching<Note> {
 public:
  explicit NoteWait(WorkerCore& worker) : Matching(worker, worker.notes, Tag{}, Match::all_bits, {}) {}

 private:
  void take(Arrival& arrival) override {
    Note note;
    note.source = arrival.peer.handle();
    put_bytes(Internals::resize(note, arrival.header_size), arrival.header());
    arrival.peer.inbox.release(arrival, Receipt::Fate::received);
    finish(std::move(note));
  }
  [[nodiscard]] std::string describe() const override { return "next_note"; }
};

class Probe final : public Matching<std::optional<Message>> {
 public:
  Probe(WorkerCore& worker, const Match& match) : Matching(worker, worker.tags, match.tag, match.mask, match.source) {}

 private:
  void start() override {
    if (Arrival* arrival = matcher_.find_arrival(selector)) return take(*arrival);
    source_ = {};
    finish(std::nullopt);
  }
  void take(Arrival& arrival) override {
    Message message = message_of(arrival);
    source_ = {};
    finish(std::move(message));
  }
};

bool is_foreign(const WorkerCore& worker, const Endpoint& source) noexcept {
  return source && &Internals::peer(source)->worker != &worker;
}

template <class T>
[[gnu::cold]] Future<T> foreign_source() {
  return Future<T>{make_error(Errc::invalid_argument, "receive: the source is an endpoint of another worker")};
}

template <class Kind>
Future<typename Kind::Value> launch_matching(WorkerCore& worker, const Match& match) {
  if (is_foreign(worker, match.source)) return foreign_source<typename Kind::Value>();
  return launch<Kind>(*worker.executor, worker, match);
}

[[gnu::cold]] Future<Message> bad_buffer(const MutableBuffer& buffer) {
  return Future<Message>{blame("receive", "the buffer", why_unusable(buffer))};
}

}  // namespace

Claim claim_for(Arrival& arrival) {
  Claim claim;
  Internals::message(claim) = message_of(arrival);
  Internals::arrival(claim) = &arrival;
  return claim;
}

Future<Message> receive(WorkerCore& worker, Tag tag, std::uint64_t mask, const Endpoint& source,
                        const MutableBuffer& buffer) {
  LocalBytes bytes;
  if (!resolve(buffer, true, bytes)) return bad_buffer(buffer);
  if (is_foreign(worker, source)) return foreign_source<Message>();
  return launch<Receive>(*worker.executor, worker, tag, mask, source, bytes);
}

Future<Message> receive_claimed(WorkerCore& worker, Claim& claim, const MutableBuffer& buffer) {
  if (Internals::arrival(claim) == nullptr) {
    return Future<Message>{make_error(Errc::invalid_argument, "receive: the claim is empty, or was received already")};
  }
  LocalBytes bytes;
  if (!resolve(buffer, true, bytes)) return bad_buffer(buffer);
  if (is_foreign(worker, claim.message().source)) return foreign_source<Message>();
  return launch<ClaimedReceive>(*worker.executor, worker, std::move(claim), bytes);
}

Future<OwnedMessage> receive_allocating(WorkerCore& worker, const Match& match) {
  return launch_matching<AllocatingReceive>(worker, match);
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
  if (arrival_ == nullptr) return;
  // The message's source keeps the arrival's peer alive until this has been posted.
  detail::run_after_earlier_posts(arrival_->peer.executor, [arrival = arrival_] {
    arrival->peer.inbox.release(*arrival, detail::Receipt::Fate::discarded);
  });
}

}  // namespace weft
