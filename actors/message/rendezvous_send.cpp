// The transitions of a rendezvous's sending side.
#include "actors/message/rendezvous_send.hpp"

#include "engine/support/assert.hpp"
#include "engine/support/error_internals.hpp"

namespace weft::detail {
namespace {
/// How long a withdrawal waits to hear whether it came in time. A stopped receiver must not hold up a deadline.
constexpr std::chrono::milliseconds withdrawal_timeout{50};
}  // namespace

RendezvousSend* RendezvousSend::announce(SendQueue& queue, Owner& owner, Space space, std::uint64_t tag, Bytes header,
                                         HeldBytes& payload, Priority priority, bool carries_payload) {
  if (!queue.has_message_credit(header.size())) return nullptr;
  Domain& domain = queue.peer().domain;
  const RegionState* shared = carries_payload ? nullptr : payload.find_shared(domain);
  std::unique_ptr<RendezvousSend> send{new RendezvousSend{queue, owner, payload}};
  send->shared_ = shared;
  send->kind_ = sending_kind(space);
  send->priority_ = priority;
  send->carries_payload_ = carries_payload;
  send->may_have_all_ = carries_payload || payload.size == 0;
  const Location source = payload.location(domain);
  // A card opens a read-only region to a peer only by registering it again.
  const bool is_unregistered = payload.region() == nullptr || !payload.region()->is_writable();
  if (!carries_payload && queue.router().selector().offers_window(payload.size, source.kind, is_unregistered)) {
    send->window_ =
        domain.keys.expose({payload.data, payload.size, Access::read, false, shared, payload.gpu(), payload.region()});
    queue.peer().outbox().announce(send->window_);
  }
  queue.peer().executor.note_started(payload.size);
  const ReadyToSend frame{.space = space,
                          .header_size = static_cast<std::uint16_t>(header.size()),
                          .source = source,
                          .has_payload = static_cast<std::uint8_t>(carries_payload),
                          .priority = priority,
                          .tag = tag,
                          .size = payload.size,
                          .send_id = send->id_,
                          .window = send->window_};
  std::uint64_t mark = 0;
  const Bytes carried = carries_payload ? Bytes{payload.data, payload.size} : Bytes{};
  return queue.try_send(frame, header, carried, mark) ? send.release() : nullptr;
}

RendezvousSend::~RendezvousSend() {
  if (state_ == State::announced) close_window();  // The announcement did not leave.
  queue_.remove_rendezvous(id_);
}

ProtocolViolation RendezvousSend::on(const ClearToSend& frame) {
  if (state_ >= State::withdrawing) return nullptr;
  if (frame.protocol != Protocol::direct && frame.protocol != Protocol::fragments)
    return "asked for a payload by an unknown protocol";
  if (!is_known(frame.destination)) return "named an unknown kind of memory";
  if (carries_payload_) return "asked for a payload that it already has";
  if (frame.size == 0 || frame.size > payload_.size) return "asked for none of a message, or for more than it has";
  request_ = frame;
  state_ = State::restarting;
  transfer_.abort();  // A transfer that is still running served a receive that has since been cancelled.
  if (transfer_.is_settled()) send_payload();
  return nullptr;
}

void RendezvousSend::send_payload() {
  WEFT_ASSERT(state_ == State::restarting);
  if (payload_.is_freed()) return withdraw({Errc::invalid_argument, "the payload was freed while the send waited"});
  state_ = State::sending;
  has_sent_ = true;
  segment_ = {payload_.data, 0, request_.size};
  Transfer::Plan plan{
      Direction::write,     request_.window, {&segment_, 1}, request_.size, payload_.location(peer_.domain),
      request_.destination, shared_};
  plan.regions = payload_.regions();
  plan.kind = kind_;
  plan.priority = priority_;
  const bool is_direct = request_.protocol == Protocol::direct;
  transfer_.start(queue_.router(), *this, plan, request_.protocol,
                  is_direct ? RouteSelector::Limit::to_routes : RouteSelector::Limit::to_frames);
}

void RendezvousSend::on_transfer(Transfer& /*transfer*/) {
  if (state_ >= State::releasing) return advance();
  if (state_ == State::withdrawing || !transfer_.is_settled()) return;
  if (state_ == State::restarting) return send_payload();
  WEFT_ASSERT(state_ == State::sending);
  // A refusal needs nothing more. It means that the receive was cancelled, and the message stays announced.
  state_ = State::announced;
  if (transfer_.outcome() == Transfer::Outcome::success) {
    may_have_all_ = true;
    peer_.outbox().send(
        Sent{.route = transfer_.metrics_row().route_id(), .send_id = id_, .window_id = request_.window.id()});
  }
  if (transfer_.outcome() == Transfer::Outcome::failed) withdraw(transfer_.failure());
}

void RendezvousSend::on(const Receipt& frame) {
  if (state_ >= State::releasing) return;
  switch (frame.fate) {
    case Receipt::Fate::received:
      if (!has_sent_ || frame.protocol != request_.protocol) {
        received_in_ = frame.protocol == Protocol::eager
                           ? &peer_.metrics().immediate_row(kind_)
                           : &queue_.router().row_for_peers_route(kind_, frame.protocol, frame.route);
        received_in_->bytes += payload_.size;
      }
      return conclude({});
    case Receipt::Fate::closing:
      return conclude({Errc::closed, "the peer closed the connection without receiving the message"});
    case Receipt::Fate::too_large:
      return conclude(make_error(Errc::limit_exceeded, "the payload's ", payload_.size,
                                 " bytes are more than the peer's WEFT_MAX_ALLOCATED_MESSAGE. It was not delivered."));
    default:
      return conclude(state_ == State::withdrawing ? failure_
                                                   : Error{Errc::withdrawn, "the receiver discarded the message"});
  }
}

void RendezvousSend::withdraw(Error reason) {
  if (state_ >= State::withdrawing) return;
  state_ = State::withdrawing;
  failure_ = std::move(reason);
  close_window();
  transfer_.abort();
  peer_.outbox().send(Withdraw{.has_written = static_cast<std::uint8_t>(transfer_.has_moved_bytes()), .send_id = id_});
  peer_.loop().set(receipt_timer_, withdrawal_timeout);
}

void RendezvousSend::close_window() noexcept {
  const bool was_served = peer_.domain.keys.withdraw(window_);
  // On shared memory, `Reading` tells of a read. Elsewhere this side serves it, unless the peer's GPU has a mapping.
  if (window_ && !peer_.has_shared_frames)
    may_have_all_ |= was_served || (payload_.region() != nullptr && Gpus::get() != nullptr);
}

void RendezvousSend::on_no_receipt() {
  WEFT_ASSERT(state_ == State::withdrawing);
  const bool may_be_reading = window_ && peer_.has_shared_frames && !peer_.outbox().lane().has_delivered_all();
  if (!may_have_all_ && !may_be_reading) return conclude(failure_);
  conclude(make_error(Errc::outcome_unknown, failure_.message(),
                      ", and the outcome is unknown: the receiver may have all of the message, and has not answered."));
}

void RendezvousSend::on_end(const Error& cause) {
  if (state_ < State::releasing) {
    close_window();
    if (may_have_all_ || (window_ && peer_.has_shared_frames))
      return conclude(ErrorInternals::with_unknown_outcome(cause));
    return conclude(state_ == State::withdrawing ? failure_ : cause);
  }
  transfer_.abort();  // A packed transfer stops waiting for its answer, now that none can come.
  advance();
}

void RendezvousSend::conclude(Error failure) {
  WEFT_ASSERT(state_ < State::releasing);
  state_ = State::releasing;
  failure_ = std::move(failure);
  receipt_timer_.cancel();
  close_window();
  transfer_.abort();
  advance();
}

void RendezvousSend::advance() {
  WEFT_ASSERT(state_ >= State::releasing);
  if (state_ == State::releasing) {
    if (transfer_.holds_buffer()) return;
    // A copy that the peer's GPU has begun cannot be stopped, and would fault if the memory were freed.
    if (payload_.gpu() != nullptr && copy_wait_.must_wait(peer_, window_)) {
      if (!hold_) hold_.emplace(peer_);
      return peer_.loop().set(quiet_timer_, std::chrono::milliseconds{1});
    }
    state_ = State::draining;
    payload_ = {};
    owner_.on_outcome(copy_wait_.explain(failure_));
  }
  if (transfer_.is_settled()) delete this;
}

}  // namespace weft::detail
