// A send that cannot finish inside its call: it waits for its turn, and then goes eagerly or is announced.
#include "actors/message/send.hpp"

#include <weft/endpoint.hpp>

#include "actors/message/host_copy.hpp"
#include "actors/message/rendezvous_send.hpp"
#include "actors/transfer/metered_operation.hpp"

namespace weft::detail {
namespace {

const char* verb_for(Space space) { return space == Space::tag ? "send to" : "active message to"; }

// The operation is the last base, so that the first members fill its padding.
class Send final : SendQueue::Entry, RendezvousSend::Owner, public MeteredOperation<void> {
 public:
  Send(Peer& peer, Space space, std::uint64_t tag, Bytes header, const LocalBytes& payload, bool is_synchronous)
      : MeteredOperation(peer, verb_for(space), sending_kind(space)),
        space_(space),
        is_synchronous_(is_synchronous),
        tag_(tag),
        payload_(payload),
        header_(header) {}
  /// For a message that is in the lane already, but has not left.
  Send(Peer& peer, Space space, std::uint64_t mark, Stopwatch watch, std::uint64_t size)
      : MeteredOperation(peer, verb_for(space), sending_kind(space), watch, size), space_(space), departure_(mark) {}

 private:
  void start() override {
    begin_metering(payload_.size);
    if (departure_ != 0) return peer_.send_queue.await_departure(*this, departure_);
    if (is_turned_away()) return;
    try {
      if (wants_download() && peer_.send_queue.downloads < HostCopy::most_ahead) start_download();
      peer_.send_queue.enqueue(*this);
    } catch (const std::exception&) {  // It is in no queue, so the end of the connection would not find it.
      peer_.loop.break_down();
      on_outcome(Error::from_current_exception());
    }
  }

  [[nodiscard]] bool wants_download() const noexcept {
    return payload_.gpu() != nullptr && payload_.size < peer_.selection.eager_below(MemoryKind::cuda);
  }
  void start_download() {
    download_ = std::make_unique<HostCopy>(peer_, payload_, Callback::to<&Send::on_downloaded>(this));
  }
  void on_downloaded() {
    if (!cause_ && download_->failure()) {
      cause_ = download_->failure();
      peer_.send_queue.remove(*this);
    }
    if (cause_) return on_outcome(cause_);
    payload_ = HeldBytes{{download_->data(), payload_.size, nullptr}};
    peer_.outbox.pump_soon();
  }

  bool try_send() override {
    SendQueue& send_queue = peer_.send_queue;
    if (wants_download()) [[unlikely]] {
      if (!download_) start_download();
      return false;
    }
    bool is_eager = payload_.size < peer_.selection.always_eager_below();
    if (!is_eager && payload_.size < peer_.selection.eager_below(MemoryKind::heap))
      is_eager = payload_.find_shared(peer_.domain) == nullptr;
    if (download_ || payload_.gpu() != nullptr) [[unlikely]]
      is_eager = download_ != nullptr;
    if (is_eager && !send_queue.has_byte_credit(payload_.size)) {
      if (send_queue.may_get_credit_soon()) return false;
      is_eager = false;
    }
    if (!is_eager || is_synchronous_) {
      rendezvous_ =
          RendezvousSend::announce(peer_, *this, {.space = space_, .tag = tag_}, header_.bytes(), payload_, is_eager);
      if (rendezvous_ != nullptr) unlink();
      return rendezvous_ != nullptr;
    }
    if (!send_queue.try_send_eager(space_, tag_, header_.bytes(), {payload_.data, payload_.size}, departure_))
      return false;
    unlink();
    row_ = &peer_.metrics.usual(kind());
    if (departure_ == 0) {
      on_departed();
    } else {
      send_queue.await_departure(*this, departure_);
    }
    return true;
  }

  void stop(Errc reason) override {
    if (rendezvous_ != nullptr) return rendezvous_->withdraw(stopped(reason));
    peer_.send_queue.remove(*this);
    // A message that is in the lane cannot be taken back, and its payload has been copied.
    on_outcome(departure_ != 0 ? Error{} : stopped(reason, "Nothing was sent."));
  }

  void on_departed() override { on_outcome({}); }
  void on_dropped(const Error& cause) override { on_outcome(cause); }
  void on_outcome(const Error& cause) override {
    if (download_) [[unlikely]] {
      if (download_->is_running()) {  // The GPU still reads the payload.
        if (!cause_) cause_ = cause;
        return;
      }
      download_.reset();
    }
    payload_ = {};
    if (rendezvous_ != nullptr) row_ = rendezvous_->metrics_row();
    if (cause) return fail_late(cause);
    if (rendezvous_ == nullptr) row_->bytes += size_;
    finish_metered();
  }

  Space space_;
  bool is_synchronous_ = false;
  std::uint64_t tag_ = 0;
  HeldBytes payload_;
  Block header_;
  std::uint64_t departure_ = 0;
  RendezvousSend* rendezvous_ = nullptr;
  std::unique_ptr<HostCopy> download_;
  Error cause_;
};
static_assert(sizeof(Send) <= 256, "a waiting send would take a block of twice the size");

[[gnu::noinline]] Future<void> await_departure(Peer& peer, Space space, std::uint64_t mark, Stopwatch watch,
                                               std::uint64_t size) {
  return launch<Send>(peer.executor, peer, space, mark, watch, size);
}

[[gnu::noinline]] Future<void> send_later(Peer& peer, Space space, std::uint64_t tag, Bytes header,
                                          const LocalBytes& payload, bool is_synchronous) {
  return launch<Send>(peer.executor, peer, space, tag, header, payload, is_synchronous);
}

[[gnu::always_inline]] inline Future<void> send_in_call(Peer& peer, Space space, std::uint64_t tag, Bytes header,
                                                        const LocalBytes& payload, Stopwatch watch) {
  std::uint64_t mark = 0;
  if (!peer.send_queue.try_send_eager(space, tag, header, payload.bytes(), mark)) [[unlikely]]
    return send_later(peer, space, tag, header, payload, false);
  if (mark != 0) return await_departure(peer, space, mark, watch, payload.size);
  peer.metrics.usual(sending_kind(space)).succeed_in_call(watch, payload.size);
  return Future<void>{std::in_place};
}

[[gnu::noinline]] Future<void> send_timed(Peer& peer, Space space, std::uint64_t tag, Bytes header,
                                          const LocalBytes& payload) {
  return send_in_call(peer, space, tag, header, payload, peer.metrics.usual(sending_kind(space)).begin_in_call());
}

/// On the worker's own thread, a small message goes straight into the lane.
[[gnu::always_inline]] inline Future<void> send(Peer& peer, Space space, std::uint64_t tag, Bytes header,
                                                const LocalBytes& payload) {
  const Executor::Entry entry{peer.executor};
  if (!entry || payload.size >= peer.selection.always_eager_below() || !peer.is_open() || peer.send_queue.has_queue())
    return launch<Send>(entry, peer, space, tag, header, payload, false);
  if (peer.metrics.usual(sending_kind(space)).is_due()) [[unlikely]]
    return send_timed(peer, space, tag, header, payload);
  return send_in_call(peer, space, tag, header, payload, {});
}

[[gnu::cold, gnu::noinline]] Future<void> refuse(Peer& peer, Space space, const char* subject, const Error& cause) {
  return Future<void>{peer.metrics.refuse(peer.executor, sending_kind(space),
                                          blame(concat(verb_for(space), " ", peer.name), subject, cause))};
}

[[gnu::cold, gnu::noinline]] Error header_too_large(std::size_t size) {
  return make_error(Errc::limit_exceeded, "has ", size, " bytes, and the limit is ", Endpoint::max_header_size,
                    ". Send the rest as payload.");
}

[[gnu::noinline]] Future<void> send_from_gpu(Peer& peer, Space space, std::uint64_t tag, Bytes header,
                                             LocalBytes payload, bool is_synchronous) {
  Ref<RegionState> keeper;
  if (const Error error = locate_on_gpu(payload, peer.domain, keeper)) return refuse(peer, space, "the payload", error);
  return send_later(peer, space, tag, header, payload, is_synchronous);
}

}  // namespace

[[gnu::noinline, gnu::flatten]] Future<void> send_tagged(Peer& peer, std::uint64_t tag, const ConstBuffer& payload,
                                                         bool is_synchronous) {
  LocalBytes bytes;
  if (!resolve(payload, false, bytes)) return refuse(peer, Space::tag, "the payload", why_unusable(payload));
  if (!is_on_host(bytes)) [[unlikely]]
    return send_from_gpu(peer, Space::tag, tag, {}, bytes, is_synchronous);
  return is_synchronous ? send_later(peer, Space::tag, tag, {}, bytes, true) : send(peer, Space::tag, tag, {}, bytes);
}

[[gnu::noinline, gnu::flatten]] Future<void> send_active(Peer& peer, std::uint16_t id, const ConstBuffer& header,
                                                         const ConstBuffer& payload) {
  LocalBytes head;
  LocalBytes bytes;
  if (!resolve(header, false, head) || !is_on_host(head))
    return refuse(peer, Space::active, "the header", resolve_on_host(header, head));
  if (!resolve(payload, false, bytes)) return refuse(peer, Space::active, "the payload", why_unusable(payload));
  if (head.size > Endpoint::max_header_size) {
    return refuse(peer, Space::active, "the header", header_too_large(head.size));
  }
  if (!is_on_host(bytes)) [[unlikely]]
    return send_from_gpu(peer, Space::active, id, head.bytes(), bytes, false);
  return send(peer, Space::active, id, head.bytes(), bytes);
}

}  // namespace weft::detail
