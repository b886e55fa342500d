// The receiver's handlers.
#include "actors/message/rendezvous_receive.hpp"

#include <sys/mman.h>

#include "actors/worker/peer.hpp"
#include "actors/worker/worker_core.hpp"

namespace weft::detail {
namespace {

void wipe(std::byte* data, std::size_t size) noexcept {
  // A block this large is aligned. Giving its pages back zeroes them, and commits no memory on the peer's word alone.
  const std::size_t dropped = size > 32 * mib ? size / huge_page * huge_page : 0;
  const std::size_t done = dropped != 0 && ::madvise(data, dropped, MADV_DONTNEED) == 0 ? dropped : 0;
  std::memset(data + done, 0, size - done);
}

}  // namespace

RendezvousReceive::RendezvousReceive(InboundMessage& arrival, HeldBytes buffer, Owner& owner,
                                     OperationKind kind) noexcept
    : peer_(arrival.peer), arrival_(&arrival), owner_(owner), buffer_(std::move(buffer)), kind_(kind) {
  buffer_.size = std::min<std::uint64_t>(buffer_.size, arrival.size);
  arrival.receiving = this;
  peer_.hold();
}

void RendezvousReceive::start(InboundMessage& arrival, HeldBytes buffer, Owner& owner, OperationKind kind) {
  (new RendezvousReceive{arrival, std::move(buffer), owner, kind})->begin();
}

void RendezvousReceive::upload() {
  protocol_ = Protocol::eager;
  may_be_written_ = true;
  const std::uint8_t device = buffer_.gpu()->device;
  Result<PinnedBlock> stage =
      peer_.worker.is_stopping() ? Result<PinnedBlock>{WorkerCore::destroyed()} : try_pin(device, buffer_.size);
  if (!stage) return conclude_soon(stage.failure());
  stage_ = std::move(*stage);
  put_bytes(stage_.data(), arrival_->payload().first(buffer_.size));
  const GpuCopy copy{buffer_.data, stage_.data(), buffer_.size};
  peer_.worker.gpu().copy(upload_, device, GpuMove::to_gpu, {&copy, 1});
}

void RendezvousReceive::on_uploaded() {
  if (is_concluded_) return advance();
  conclude(upload_.failure);
}

void RendezvousReceive::begin() {
  if (buffer_.is_freed())
    return conclude_soon({Errc::invalid_argument, "the buffer was freed while the receive waited"});
  if (arrival_->has_payload) return upload();
  Domain& domain = peer_.domain;
  const RegionState* shared = buffer_.find_shared(domain);
  const Location destination = buffer_.location(domain);
  protocol_ = peer_.selection.choose_rendezvous(arrival_->source.kind, destination.kind, buffer_.size,
                                                bool{arrival_->window}, buffer_.region() == nullptr);
  if (buffer_.size != 0 && protocol_ == Protocol::fetch) {
    segment_ = {buffer_.data, 0, buffer_.size};
    Transfer::Plan plan{Direction::read, arrival_->window, {&segment_, 1}, buffer_.size,
                        destination,     arrival_->source, shared};
    plan.regions = buffer_.regions();
    plan.kind = kind_;
    return transfer_.start(peer_, *this, plan, protocol_, RouteSelector::Limit::to_routes);
  }
  if (buffer_.size != 0)
    window_ =
        domain.keys.expose({buffer_.data, buffer_.size, Access::write, true, shared, buffer_.gpu(), buffer_.region()});
  if (window_) {
    may_be_written_ = true;
    // Only the sender's word says that it has filled the window, and the application may well send the bytes back.
    // A peer on shm is trusted with this process's memory as it is.
    if (owner_.has_pooled_buffer() && !peer_.has_shared_frames) wipe(buffer_.data, buffer_.size);
    if (protocol_ == Protocol::direct) peer_.outbox.announce(window_);
    return peer_.outbox.send(ClearToSend{.protocol = protocol_,
                                         .destination = destination,
                                         .send_id = arrival_->send_id,
                                         .size = buffer_.size,
                                         .window = window_});
  }
  conclude_soon(buffer_.size != 0 ? keys_used_up() : Error{});
}

void RendezvousReceive::conclude_soon(Error failure) {
  is_concluded_ = true;
  failure_ = std::move(failure);
  peer_.loop.defer(soon_);
}

void RendezvousReceive::on(const Sent& frame) {
  if (!window_ || frame.window_id != window_.id() || is_concluded_) return;
  // The sender has finished, so there is no copy of its own left to wait for.
  peer_.domain.keys.withdraw(std::exchange(window_, {}));
  conclude({});
}

void RendezvousReceive::on_transfer(Transfer& /*transfer*/) {
  if (is_concluded_) return advance();
  // A refusal means that the sender has closed its window. Its withdrawal, or the end of the connection, follows.
  if (transfer_.outcome() == Transfer::Outcome::success) return conclude({});
  if (transfer_.outcome() != Transfer::Outcome::failed) return;
  // No other receive would fare better with a sender whose memory has failed.
  if (transfer_.refusal() != Refusal::none) arrival_->failure = transfer_.failure();
  conclude(transfer_.failure());
}

void RendezvousReceive::on_revoked(bool has_written) {
  may_be_written_ &= has_written || protocol_ == Protocol::eager;
  if (!is_concluded_ || !failure_) return conclude(arrival_->failure);
  transfer_.abort();
  advance();
}

void RendezvousReceive::stop(Error reason) {
  // An upload cannot be stopped, and putting its message back would let later ones overtake it for nothing.
  if (!is_concluded_ && !upload_.is_running()) conclude(std::move(reason));
}

void RendezvousReceive::conclude(Error failure) {
  is_concluded_ = true;
  failure_ = std::move(failure);
  peer_.domain.keys.withdraw(window_);
  transfer_.abort();
  advance();
}

void RendezvousReceive::advance() {
  if (transfer_.holds_buffer() || upload_.is_running()) return;
  // A sender that has the buffer mapped may be in the middle of a copy.
  if (window_ && !peer_.domain.keys.is_quiet(window_)) return peer_.loop.set(timer_, std::chrono::milliseconds{1});
  window_ = {};
  if (InboundMessage* arrival = std::exchange(arrival_, nullptr)) {
    arrival->receiving = nullptr;
    const std::size_t size = std::exchange(buffer_, {}).size;
    const bool has_read = protocol_ == Protocol::fetch && size != 0;
    MetricsRow& row = has_read                       ? transfer_.metrics_row()
                      : protocol_ == Protocol::eager ? peer_.metrics.usual(kind_)
                                                     : peer_.metrics.of(kind_, protocol_);
    if (failure_) {
      owner_.on_not_landed(*arrival, failure_, !may_be_written_ && !transfer_.has_moved_bytes(), row);
    } else {
      if (!has_read) row.bytes += size;
      owner_.on_landed(*arrival, protocol_, row);
    }
  }
  if (!transfer_.is_settled()) return;
  peer_.let_go();
  delete this;
}

}  // namespace weft::detail
