// The receiver's handlers.
#include "actors/tag/rendezvous_receive.hpp"

#include "actors/peer/peer.hpp"

namespace weft::detail {

RendezvousReceive::RendezvousReceive(Arrival& arrival, HeldBytes buffer, Owner& owner) noexcept
    : peer_(arrival.peer), arrival_(&arrival), owner_(owner), buffer_(std::move(buffer)) {
  buffer_.size = std::min<std::uint64_t>(buffer_.size, arrival.size);
  arrival.receiving = this;
  ++peer_.inbox.rendezvous;
}

void RendezvousReceive::start(Arrival& arrival, HeldBytes buffer, Owner& owner) {
  (new RendezvousReceive{arrival, std::move(buffer), owner})->begin();
}

void RendezvousReceive::begin() {
  Domain& domain = peer_.domain;
  const RegionState* shared = buffer_.find_shared(domain);
  const Location destination = buffer_.location(domain);
  protocol_ =
      peer_.selection.choose_rendezvous(arrival_->source.kind, destination.kind, buffer_.size, bool{arrival_->window});
  if (buffer_.size != 0 && protocol_ == Protocol::fetch) {
    segment_ = {buffer_.data, 0, buffer_.size};
    const Transfer::Plan plan{Direction::read, arrival_->window, {&segment_, 1}, buffer_.size,
                              destination,     arrival_->source, shared};
    return transfer_.start(peer_, *this, plan, protocol_, Selection::Limit::to_routes);
  }
  if (buffer_.size != 0) window_ = domain.keys.expose({buffer_.data, buffer_.size, Access::write, true, shared});
  if (window_) {
    may_be_written_ = true;
    return peer_.outbox.send(ClearToSend{.protocol = protocol_,
                                         .destination = destination,
                                         .send_id = arrival_->send_id,
                                         .size = buffer_.size,
                                         .window = window_});
  }
  is_concluded_ = true;
  if (buffer_.size != 0)
    failure_ = make_error(Errc::limit_exceeded, "the context's ", PublicTable::capacity, " keys are all in use");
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
  if (transfer_.outcome() == Transfer::Outcome::forbidden_fallback) return conclude(peer_.forbidden_fallback());
}

void RendezvousReceive::on_revoked(bool has_written) {
  may_be_written_ &= has_written;
  if (!is_concluded_ || !failure_) return conclude(arrival_->failure);
  transfer_.abort();
  advance();
}

void RendezvousReceive::stop(Error reason) {
  if (!is_concluded_) conclude(std::move(reason));
}

void RendezvousReceive::conclude(Error failure) {
  is_concluded_ = true;
  failure_ = std::move(failure);
  peer_.domain.keys.withdraw(window_);
  transfer_.abort();
  advance();
}

void RendezvousReceive::advance() {
  if (transfer_.holds_buffer()) return;
  // A sender that has the buffer mapped may be in the middle of a copy.
  if (window_ && !peer_.domain.keys.is_quiet(window_)) return peer_.loop.set(timer_, std::chrono::milliseconds{1});
  window_ = {};
  if (Arrival* arrival = std::exchange(arrival_, nullptr)) {
    arrival->receiving = nullptr;
    const std::size_t size = std::exchange(buffer_, {}).size;
    if (failure_) {
      owner_.on_not_landed(*arrival, failure_, !may_be_written_ && !transfer_.has_moved_bytes());
    } else {
      if (protocol_ == Protocol::fetch && size != 0) {
        ++transfer_.tally().operations;
      } else {
        peer_.tallies.of(protocol_, "").count(size);
      }
      owner_.on_landed(*arrival, protocol_);
    }
  }
  if (!transfer_.is_settled()) return;
  --peer_.inbox.rendezvous;
  if (peer_.has_ended()) peer_.review_soon();
  delete this;
}

}  // namespace weft::detail
