// The sender's handlers.
#include "actors/message/rendezvous_send.hpp"

#include "actors/worker/peer.hpp"

namespace weft::detail {
namespace {
/// How long a withdrawal waits to hear whether it came in time. A stopped receiver must not hold up a deadline.
constexpr std::chrono::milliseconds patience{50};
}  // namespace

RendezvousSend* RendezvousSend::announce(Peer& peer, Owner& owner, const Eager& envelope, Bytes header,
                                         HeldBytes& payload, bool is_eager) {
  if (!peer.send_queue.has_message_credit()) return nullptr;
  const RegionState* shared = is_eager ? nullptr : payload.find_shared(peer.domain);
  std::unique_ptr<RendezvousSend> send{new RendezvousSend{peer, owner, payload}};
  send->shared_ = shared;
  send->kind_ = sending_kind(envelope.space);
  send->is_carried_ = is_eager;
  send->id_ = peer.send_queue.rendezvous.add(*send);
  const auto take_back = [&] {
    send->close_window();
    peer.send_queue.rendezvous.remove(send->id_);
  };
  try {
    if (!is_eager &&
        peer.selection.offers_window(payload.size, payload.location(peer.domain).kind, payload.region() == nullptr)) {
      send->window_ = peer.domain.keys.expose(
          {payload.data, payload.size, Access::read, false, shared, payload.gpu(), payload.region()});
      peer.outbox.announce(send->window_);
    }
    const ReadyToSend frame{.space = envelope.space,
                            .header_size = static_cast<std::uint16_t>(header.size()),
                            .source = payload.location(peer.domain),
                            .has_payload = static_cast<std::uint16_t>(is_eager),
                            .tag = envelope.tag,
                            .size = payload.size,
                            .send_id = send->id_,
                            .window = send->window_};
    std::uint64_t mark = 0;
    if (peer.send_queue.try_send(frame, header, is_eager ? Bytes{payload.data, payload.size} : Bytes{}, mark))
      return send.release();
  } catch (...) {
    take_back();
    throw;
  }
  take_back();
  return nullptr;
}

ProtocolViolation RendezvousSend::on(const ClearToSend& frame) {
  if (withdrawal_ || is_concluded_) return nullptr;
  if (frame.protocol != Protocol::direct && frame.protocol != Protocol::fragments)
    return "asked for a payload by an unknown protocol";
  if (!is_known(frame.destination)) return "named an unknown kind of memory";
  if (is_carried_) return "asked for a payload that it already has";
  if (frame.size == 0 || frame.size > payload_.size) return "asked for none of a message, or for more than it has";
  request_ = frame;
  has_request_ = true;
  transfer_.abort();  // It served a receive that has since been cancelled.
  if (transfer_.is_settled()) send_payload();
  return nullptr;
}

void RendezvousSend::send_payload() {
  has_request_ = false;
  if (payload_.is_freed()) return withdraw({Errc::invalid_argument, "the payload was freed while the send waited"});
  has_sent_ = true;
  landing_window_ = request_.window.id();
  segment_ = {payload_.data, 0, request_.size};
  Transfer::Plan plan{
      Direction::write,     request_.window, {&segment_, 1}, request_.size, payload_.location(peer_.domain),
      request_.destination, shared_};
  plan.regions = payload_.regions();
  plan.kind = kind_;
  const bool is_direct = request_.protocol == Protocol::direct;
  transfer_.start(peer_, *this, plan, request_.protocol,
                  is_direct ? RouteSelector::Limit::to_routes : RouteSelector::Limit::to_frames);
}

void RendezvousSend::on_transfer(Transfer& /*transfer*/) {
  if (withdrawal_ || is_concluded_) return advance();
  if (!transfer_.is_settled()) return;
  if (has_request_) return send_payload();
  // A refusal means that the receive was cancelled. The message stays announced.
  if (transfer_.outcome() == Transfer::Outcome::success)
    peer_.outbox.send(Sent{.send_id = id_, .window_id = landing_window_});
  if (transfer_.outcome() == Transfer::Outcome::failed) withdraw(transfer_.failure());
}

void RendezvousSend::on(const Receipt& frame) {
  if (is_concluded_) return;
  switch (frame.fate) {
    case Receipt::Fate::received:
      if (!has_sent_ || frame.protocol != request_.protocol) {
        PeerMetrics& metrics = peer_.metrics;
        received_in_ = frame.protocol == Protocol::eager ? &metrics.usual(kind_) : &metrics.of(kind_, frame.protocol);
        received_in_->bytes += payload_.size;
      }
      return conclude({});
    case Receipt::Fate::closing:
      return conclude({Errc::closed, "the peer closed the connection without receiving the message"});
    case Receipt::Fate::too_large:
      return conclude(make_error(Errc::limit_exceeded, "the payload's ", payload_.size,
                                 " bytes are more than the peer's WEFT_MAX_ALLOCATED_MESSAGE. It was not delivered."));
    default:
      return conclude(withdrawal_ ? withdrawal_ : Error{Errc::withdrawn, "the receiver discarded the message"});
  }
}

void RendezvousSend::withdraw(Error reason) {
  if (withdrawal_ || is_concluded_) return;
  withdrawal_ = std::move(reason);
  close_window();
  transfer_.abort();
  peer_.outbox.send(Withdraw{.has_written = static_cast<std::uint8_t>(transfer_.has_moved_bytes()), .send_id = id_});
  peer_.loop.set(patience_, patience);
}

void RendezvousSend::on_no_answer() {
  conclude(
      make_error(code_of(withdrawal_), withdrawal_.message(),
                 ". The receiver has not answered: if it had all of the message by then, it may still deliver it."));
}

void RendezvousSend::on_end(const Error& cause) {
  if (is_concluded_) {
    transfer_.abort();
    return advance();
  }
  conclude(withdrawal_ ? withdrawal_ : cause);
}

void RendezvousSend::conclude(Error failure) {
  is_concluded_ = true;
  failure_ = std::move(failure);
  patience_.cancel();
  close_window();
  transfer_.abort();
  advance();
}

void RendezvousSend::close_window() noexcept { peer_.domain.keys.withdraw(window_); }

void RendezvousSend::advance() {
  if (!is_concluded_ || transfer_.holds_buffer()) return;
  // A copy that a GPU has begun cannot be stopped, and would fault if the memory were freed.
  if (payload_.gpu() != nullptr && !peer_.domain.keys.is_quiet(window_)) {
    if (!std::exchange(holds_peer_, true)) peer_.hold();
    return peer_.loop.set(quiet_, std::chrono::milliseconds{1});
  }
  if (Owner* owner = std::exchange(owner_, nullptr)) {
    payload_ = {};
    owner->on_outcome(failure_);
  }
  if (!transfer_.is_settled()) return;
  peer_.send_queue.forget(id_);
  if (holds_peer_) peer_.let_go();
  delete this;
}

}  // namespace weft::detail
