// A send tries `SendQueue::try_now`, and otherwise becomes an operation: queued -> departing | announced -> done.
#include "actors/message/send.hpp"

#include "actors/message/rendezvous_send.hpp"
#include "actors/peer/peer_operation.hpp"
#include "engine/support/assert.hpp"
#include "engine/support/error_internals.hpp"

namespace weft::detail {

/// The payload of a small message from GPU memory, copied to the host so that it can go eagerly.
class HostCopy final : public Pooled, Immovable {
 public:
  /// Whether a message that is not yet first in the queue may start its copy. The limit bounds the pinned memory.
  static bool may_start_early(const SendQueue& queue) noexcept { return queue.host_copies_ < 128; }

  /// `on_done` is called once, from the loop. Until then the copy must not be destroyed.
  HostCopy(SendQueue& queue, const HeldBytes& payload, Callback on_done)
      : queue_(queue), hold_(queue.peer()), job_(on_done), failed_(on_done) {
    const std::uint8_t device = payload.gpu()->device;
    if (Result<PinnedBlock> bytes = try_pin(device, payload.size)) {
      bytes_ = std::move(*bytes);
      const GpuCopy copy{bytes_.data(), payload.data, payload.size};
      queue.peer().gpu().copy(job_, device, GpuMove::to_host, {&copy, 1});
    } else {
      job_.failure = bytes.failure();
      queue.peer().loop().defer(failed_);
    }
    ++queue_.host_copies_;
  }
  ~HostCopy() { --queue_.host_copies_; }

  [[nodiscard]] bool is_running() const noexcept { return job_.is_running() || failed_.is_linked(); }
  [[nodiscard]] const Error& failure() const noexcept { return job_.failure; }
  [[nodiscard]] std::byte* data() const noexcept { return bytes_.data(); }

 private:
  SendQueue& queue_;
  PeerServices::Hold hold_;
  PinnedBlock bytes_;
  GpuJob job_;
  Deferred failed_;
};

namespace {

// The operation is the last base, so that the first members fill its padding.
class SendOperation final : SendQueue::Entry, RendezvousSend::Owner, public PeerOperation<void> {
 public:
  SendOperation(PeerServices& peer, SendQueue& queue, Space space, std::uint64_t tag, Bytes header,
                const LocalBytes& payload, Priority priority, bool is_synchronous)
      : PeerOperation(peer, sending_kind(space)),
        space_(space),
        priority_(priority),
        is_synchronous_(is_synchronous),
        queue_(queue),
        tag_(tag),
        payload_(payload),
        header_(header) {}
  /// Continues a message that the immediate path has put into the lane, and that has not left yet.
  SendOperation(PeerServices& peer, SendQueue& queue, Space space, std::uint64_t mark, Stopwatch watch,
                std::uint64_t size)
      : PeerOperation(peer, sending_kind(space), watch, size),
        state_(State::departing),
        space_(space),
        queue_(queue),
        departure_(mark) {}

 private:
  enum class State : std::uint8_t {
    queued,     ///< It waits for its turn, for credit, for room, or for its `HostCopy`.
    departing,  ///< Its eager frame is in the lane.
    announced,  ///< A `RendezvousSend` has it.
    failing,    ///< It has failed while queued, but the GPU still reads the payload.
  };

  void start() override {
    begin_metering(payload_.size);
    if (wants_range()) start_range(likely_route());
    if (state_ == State::departing) return queue_.await_departure(*this, departure_);
    if (fail_if_closed()) return;
    or_fail_for_memory([&] {
      if (needs_host_copy() && HostCopy::may_start_early(queue_)) start_host_copy();
      queue_.enqueue(*this);
    });
  }

  [[nodiscard]] bool needs_host_copy() const noexcept {
    return payload_.gpu() != nullptr && payload_.size < queue_.router().selector().eager_below(MemoryKind::cuda);
  }
  /// The receiver decides. For GPU memory, its buffer is taken to be on a GPU too.
  [[nodiscard]] std::string_view likely_route() const noexcept {
    if (payload_.gpu() == nullptr || needs_host_copy()) return {};
    return queue_.router().selector().choose(Direction::write, MemoryKind::cuda, MemoryKind::cuda, size_, 1).route.name;
  }
  void start_host_copy() {
    host_copy_ = std::make_unique<HostCopy>(queue_, payload_, Callback::to<&SendOperation::on_host_copy>(this));
  }
  void on_host_copy() {
    if (state_ == State::failing) return on_outcome(failure_);
    if (const Error cause = host_copy_->failure()) {
      queue_.remove(*this);
      return on_outcome(cause);
    }
    payload_ = HeldBytes{{host_copy_->data(), payload_.size, nullptr}};
    peer_.outbox().pump_soon();
  }

  [[nodiscard]] bool is_small_enough_for_eager() {
    if (host_copy_ || payload_.gpu() != nullptr) [[unlikely]]
      return host_copy_ != nullptr;
    const RouteSelector& selector = queue_.router().selector();
    return payload_.size < selector.always_eager_below() ||
           (payload_.size < selector.eager_below(MemoryKind::heap) && payload_.find_shared(peer_.domain) == nullptr);
  }

  bool try_send() override {
    WEFT_ASSERT(state_ == State::queued);
    if (needs_host_copy()) [[unlikely]] {
      if (!host_copy_) start_host_copy();
      return false;
    }
    bool is_eager = is_small_enough_for_eager();
    if (is_eager && !queue_.has_byte_credit(payload_.size)) {
      if (queue_.may_get_credit_soon(payload_.size)) return false;
      is_eager = false;
    }
    if (!is_eager || is_synchronous_) {
      rendezvous_ =
          RendezvousSend::announce(queue_, *this, space_, tag_, header_.bytes(), payload_, priority_, is_eager);
      if (rendezvous_ == nullptr) return false;
      state_ = State::announced;
      unlink();
      return true;
    }
    if (!queue_.try_send(eager_head(space_, tag_, header_.bytes()), header_.bytes(), {payload_.data, payload_.size},
                         departure_))
      return false;
    state_ = State::departing;
    unlink();
    row_ = &peer_.metrics().immediate_row(kind());
    departure_ == 0 ? on_departed() : queue_.await_departure(*this, departure_);
    return true;
  }

  void stop(Errc reason) override {
    if (state_ == State::announced) return rendezvous_->withdraw(stopped(reason));
    if (state_ == State::failing) return;
    queue_.remove(*this);
    // A message that is in the lane cannot be taken back, and its payload has been copied, so the send has succeeded.
    on_outcome(state_ == State::departing ? Error{} : stopped(reason, "Nothing was sent."));
  }

  void on_departed() override {
    WEFT_ASSERT(state_ == State::departing);
    on_outcome({});
  }
  void abandon(const Error& cause) override { on_outcome(cause); }
  void on_dropped(const Error& cause) override {
    // A lane that closes still sends what it holds, and one that encrypts does not know how much of that has left.
    on_outcome(state_ == State::departing
                   ? or_out_of_memory([&] { return ErrorInternals::with_unknown_outcome(cause); })
                   : cause);
  }
  void on_outcome(const Error& cause) override {
    if (host_copy_ && host_copy_->is_running()) [[unlikely]] {
      state_ = State::failing;
      failure_ = cause;
      return;
    }
    host_copy_.reset();
    payload_ = {};
    if (state_ == State::announced) row_ = rendezvous_->metrics_row();
    if (cause) return fail_in_flight(cause);
    if (state_ == State::departing) row_->bytes += size_;
    finish_metered();
  }

  State state_ = State::queued;
  Space space_;
  Priority priority_ = Priority::by_size;
  bool is_synchronous_ = false;
  SendQueue& queue_;
  std::uint64_t tag_ = 0;
  HeldBytes payload_;
  Block header_;
  std::uint64_t departure_ = 0;  // The lane's mark for the eager frame.
  RendezvousSend* rendezvous_ = nullptr;
  std::unique_ptr<HostCopy> host_copy_;
  Error failure_;
};
static_assert(sizeof(SendOperation) <= 256, "a waiting send would take a block of twice the size");

[[gnu::cold, gnu::noinline]] Future<void> refuse_send(PeerServices& peer, Space space, const char* subject,
                                                      const Error& cause) {
  const OperationKind kind = sending_kind(space);
  return Future<void>{
      peer.metrics().refuse(peer.executor, kind, blame(describe_operation(kind, peer), subject, cause))};
}

[[gnu::noinline]] Future<void> send_from_gpu(PeerServices& peer, SendQueue& queue, Space space, std::uint64_t tag,
                                             Bytes header, LocalBytes payload, Priority priority, bool is_synchronous) {
  Ref<RegionState> keeper;
  if (const Error error = locate_on_gpu(payload, peer.domain, keeper))
    return refuse_send(peer, space, "the payload", error);
  return launch<SendOperation>(peer.executor, peer, queue, space, tag, header, payload, priority, is_synchronous);
}

[[gnu::always_inline]] inline Future<void> send_checked(PeerServices& peer, SendQueue& queue, Space space,
                                                        std::uint64_t tag, Bytes header, const ConstBuffer& payload,
                                                        Priority priority, bool is_synchronous) {
  LocalBytes bytes;
  if (!resolve(payload, false, bytes)) return refuse_send(peer, space, "the payload", why_unusable(payload));
  if (!is_on_host(bytes)) [[unlikely]]
    return send_from_gpu(peer, queue, space, tag, header, bytes, priority, is_synchronous);
  const Executor::Entry entry{peer.executor};
  Stopwatch watch;
  std::uint64_t mark = 0;
  if (!entry || is_synchronous || !queue.try_now(entry, space, tag, header, bytes.bytes(), watch, mark))
    return launch<SendOperation>(entry, peer, queue, space, tag, header, bytes, priority, is_synchronous);
  return mark == 0 ? Future<void>{std::in_place}
                   : launch<SendOperation>(entry, peer, queue, space, mark, watch, bytes.size);
}

[[gnu::cold, gnu::noinline]] Future<void> refuse_header(PeerServices& peer, const ConstBuffer& header) {
  LocalBytes bytes;
  Error error = resolve_on_host(header, bytes);
  if (!error) {
    error = make_error(Errc::limit_exceeded, "has ", bytes.size, " bytes, and the limit is ", Endpoint::max_header_size,
                       ". Send the rest as payload.");
  }
  return refuse_send(peer, Space::active, "the header", error);
}

}  // namespace

[[gnu::noinline, gnu::flatten]] Future<void> send_tagged(PeerServices& peer, SendQueue& queue, std::uint64_t tag,
                                                         const ConstBuffer& payload, Priority priority,
                                                         bool is_synchronous) {
  return send_checked(peer, queue, Space::tag, tag, {}, payload, priority, is_synchronous);
}

[[gnu::noinline, gnu::flatten]] Future<void> send_active(PeerServices& peer, SendQueue& queue, std::uint16_t id,
                                                         const ConstBuffer& header, const ConstBuffer& payload,
                                                         Priority priority) {
  LocalBytes head;
  if (!resolve(header, false, head) || !is_on_host(head) || head.size > Endpoint::max_header_size) [[unlikely]]
    return refuse_header(peer, header);
  return send_checked(peer, queue, Space::active, id, head.bytes(), payload, priority, false);
}

}  // namespace weft::detail
