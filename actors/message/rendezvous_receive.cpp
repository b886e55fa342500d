// The transitions of a rendezvous's receiving side.
#include "actors/message/rendezvous_receive.hpp"

#include <sys/mman.h>

#include "actors/message/inbox.hpp"
#include "engine/support/assert.hpp"

namespace weft::detail {
namespace {

void wipe(std::byte* data, std::size_t size) noexcept {
  // A block this large is aligned. Giving its pages back zeroes them, and commits no memory on the peer's word alone.
  const std::size_t dropped = size > 32 * mib ? size / huge_page * huge_page : 0;
  const std::size_t done = dropped != 0 && ::madvise(data, dropped, MADV_DONTNEED) == 0 ? dropped : 0;
  std::memset(data + done, 0, size - done);
}

}  // namespace

RendezvousReceive::RendezvousReceive(InboundMessage& message, HeldBytes buffer, Owner& owner,
                                     OperationKind kind) noexcept
    : message_(message), peer_(message.inbox.peer()), owner_(owner), buffer_(std::move(buffer)), kind_(kind) {
  WEFT_ASSERT(message.receiving == nullptr);
  buffer_.size = std::min<std::uint64_t>(buffer_.size, message.size);
  message.receiving = this;
}

void RendezvousReceive::start(InboundMessage& message, HeldBytes buffer, Owner& owner, OperationKind kind) {
  (new RendezvousReceive{message, std::move(buffer), owner, kind})->begin();
}

void RendezvousReceive::begin() {
  if (buffer_.is_freed())
    return conclude_soon({Errc::invalid_argument, "the buffer was freed while the receive waited"});
  if (message_.has_payload) return upload();
  TransferRouter& router = message_.inbox.router();
  const RegionState* shared = buffer_.find_shared(peer_.domain);
  const Location destination = buffer_.location(peer_.domain);
  const auto choose = [&](bool may_fetch) {
    return router.selector().choose_rendezvous(message_.source.kind, destination.kind, buffer_.size, may_fetch,
                                               buffer_.region() == nullptr);
  };
  protocol_ = choose(bool{message_.window});
  if (buffer_.size == 0) return conclude_soon({});
  if (protocol_ == Protocol::fetch && !try_announce_read()) protocol_ = choose(false);
  if (protocol_ == Protocol::fetch) {
    state_ = State::reading;
    segment_ = {buffer_.data, 0, buffer_.size};
    Transfer::Plan plan{Direction::read, message_.window, {&segment_, 1}, buffer_.size,
                        destination,     message_.source, shared};
    plan.regions = buffer_.regions();
    plan.kind = kind_;
    plan.priority = message_.priority;
    return transfer_.start(router, *this, plan, protocol_, RouteSelector::Limit::to_routes);
  }

  window_ = peer_.domain.keys.expose(
      {buffer_.data, buffer_.size, Access::write, true, shared, buffer_.gpu(), buffer_.region()});
  if (!window_) return conclude_soon(keys_used_up());
  state_ = State::awaiting_data;
  may_be_written_ = true;
  // A sender could claim to have filled the window without doing so, and the application may send the old contents
  // back to it. A trusted peer could read them anyway.
  if (owner_.has_pooled_buffer() && !peer_.is_trusted) wipe(buffer_.data, buffer_.size);
  if (protocol_ == Protocol::direct) peer_.outbox().announce(window_);
  peer_.outbox().send(ClearToSend{.protocol = protocol_,
                                  .destination = destination,
                                  .send_id = message_.send_id,
                                  .size = buffer_.size,
                                  .window = window_});
}

/// The frame has to be in the lane before the read begins, so it cannot wait for room.
bool RendezvousReceive::try_announce_read() {
  if (!peer_.has_shared_frames) return true;
  std::byte* room = peer_.outbox().reserve(sizeof(Reading));
  if (room == nullptr) return false;
  put_bytes(room, bytes_of(Reading{.send_id = message_.send_id}));
  peer_.outbox().commit(Urgency::now);
  // If the read finds the key, the frame was stored before the sender withdrew that. The sender looks for the frame
  // only after its `withdrawal_timeout`, when any store has long landed, so the processor needs no fence.
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return true;
}

void RendezvousReceive::upload() {
  protocol_ = Protocol::eager;
  may_be_written_ = true;
  if (const Error& cause = message_.inbox.dispatcher().stop_cause()) return conclude_soon(cause);
  const std::uint8_t device = buffer_.gpu()->device;
  Result<PinnedBlock> stage = try_pin(device, buffer_.size);
  if (!stage) return conclude_soon(stage.failure());
  stage_ = std::move(*stage);
  put_bytes(stage_.data(), message_.payload().first(buffer_.size));
  const GpuCopy copy{buffer_.data, stage_.data(), buffer_.size};
  peer_.gpu().copy(upload_, device, GpuMove::to_gpu, {&copy, 1});
  state_ = State::uploading;
}

void RendezvousReceive::on_uploaded() { state_ < State::releasing ? conclude(upload_.failure) : advance(); }

void RendezvousReceive::on(const Sent& frame) {
  if (state_ != State::awaiting_data || frame.window_id != window_.id()) return;
  senders_route_ = frame.route;
  // The sender has finished, so `advance` need not wait for a copy of the sender's to end.
  peer_.domain.keys.withdraw(std::exchange(window_, {}));
  conclude({});
}

void RendezvousReceive::on_transfer(Transfer& /*transfer*/) {
  if (state_ >= State::releasing) return advance();
  WEFT_ASSERT(state_ == State::reading);
  if (transfer_.outcome() == Transfer::Outcome::success) return conclude({});
  // A refusal means that the sender has closed its window. Its withdrawal, or the end of the connection, follows.
  if (transfer_.outcome() != Transfer::Outcome::failed) return;
  // No other receive would fare better with a sender whose memory has failed.
  if (transfer_.refusal() != Refusal::none) message_.failure = transfer_.failure();
  conclude(transfer_.failure());
}

void RendezvousReceive::on_revoked(bool has_written) {
  may_be_written_ &= has_written || protocol_ == Protocol::eager;
  const bool has_failed = state_ == State::releasing && failure_;
  conclude(has_failed ? failure_ : message_.failure);
}

void RendezvousReceive::on_sender_silent() {
  if (state_ == State::reading && transfer_.goes_on_alone()) return;
  // This side does a read over shared memory by itself, so the silence matters only once that stands still.
  const std::optional<std::uint64_t> left = transfer_.left_to_stripe();
  if (left && peer_.has_shared_frames && std::exchange(left_at_last_look_, *left) != *left) return;
  owner_.on_sender_silent();
}

void RendezvousReceive::stop(Error reason) {
  // An upload cannot be stopped, and putting its message back would let later ones overtake it for nothing.
  if (state_ < State::releasing && state_ != State::uploading) return conclude(std::move(reason));
  if (failure_) failure_ = std::move(reason);
}

void RendezvousReceive::conclude(Error failure) {
  WEFT_ASSERT(state_ != State::draining);
  state_ = State::releasing;
  failure_ = std::move(failure);
  peer_.domain.keys.withdraw(window_);
  transfer_.abort();
  advance();
}

void RendezvousReceive::conclude_soon(Error failure) {
  WEFT_ASSERT(state_ == State::starting);
  state_ = State::releasing;
  failure_ = std::move(failure);
  peer_.loop().defer(soon_);
}

void RendezvousReceive::advance() {
  WEFT_ASSERT(state_ >= State::releasing);
  if (state_ == State::releasing) {
    if (transfer_.holds_buffer() || upload_.is_running()) return;
    // A sender that has the buffer mapped may be in the middle of a copy.
    if (window_ && copy_wait_.must_wait(peer_, window_))
      return peer_.loop().set(quiet_timer_, std::chrono::milliseconds{1});
    failure_ = copy_wait_.explain(failure_);
    state_ = State::draining;
    tell_owner();
  }
  if (transfer_.is_settled()) delete this;
}

void RendezvousReceive::tell_owner() {
  message_.receiving = nullptr;
  const std::size_t size = std::exchange(buffer_, {}).size;
  const bool has_read = protocol_ == Protocol::fetch && size != 0;
  MetricsRow& row = has_read                       ? transfer_.metrics_row()
                    : protocol_ == Protocol::eager ? peer_.metrics().immediate_row(kind_)
                    : failure_ ? peer_.metrics().of(kind_, protocol_)
                               : message_.inbox.router().row_for_peers_route(kind_, protocol_, senders_route_);
  if (failure_) return owner_.on_not_landed(message_, failure_, !may_be_written_ && !transfer_.has_moved_bytes(), row);
  if (!has_read) row.bytes += size;
  owner_.on_landed(message_, protocol_, row);
}

}  // namespace weft::detail
