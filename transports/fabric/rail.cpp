// A rail's epochs, its window of packets, and the watch for silence.
#include "transports/fabric/rail.hpp"

#include "engine/support/text.hpp"

namespace weft::detail::fabric {
namespace {

/// In one WEFT_PATH_TIMEOUT.
constexpr unsigned ticks_per_timeout = 8;
/// A request's `mark` is its epoch, and below that a packet's number or this bit.
constexpr std::uint64_t no_packet = std::uint64_t{1} << 32U;
constexpr unsigned epoch_shift = 33;

}  // namespace

void Rail::Arrivals::add(std::uint32_t number) noexcept {
  if (number - first_missing < MessageHead::window) later |= std::uint64_t{1} << (number - first_missing);
  for (; (later & 1U) != 0; later >>= 1U) ++first_missing;
}

Rail::Rail(RailOwner& its_owner, unsigned index, Device its_device)
    : owner(its_owner), device(std::move(its_device)), index_(index) {}

Rail::~Rail() {
  if (!station_) return;
  if (mover.holds_buffers()) station_->port().close();
  station_->leave(*this);
}

// Epochs.

void Rail::restart(bool closes_port) {
  const bool was_ready = is_ready();
  ++epoch_;
  state_ = State::greeting;
  has_greeted_ = false;
  theirs_.reset();
  flow_ = {};
  peer_.reset();
  tick_.cancel();
  if (station_) {
    if (closes_port || !station_->port().is_card()) station_->port().close();
    if (station_->port().is_closed()) {
      station_->leave(*this);
      station_.reset();
    } else {
      station_->join(*this);
      station_->cancel_backlog(*this);
    }
  }
  mover.on_restart(!station_);
  loop().defer(greet_);
  if (was_ready) owner.on_rail_changed();
}

void Rail::open_station() {
  auto& shared = *static_cast<SharedStations*>(owner.environment.transport_state);
  if (const auto found = shared.find(device.name); found != shared.end() && !found->second->port().is_closed()) {
    station_ = found->second;
    return;
  }
  shared.erase(device.name);
  station_ = std::make_shared<Station>(loop(), device, owner.metrics);
  if (station_->port().is_card()) shared[device.name] = station_;
}

/// It is deferred, so that a peer's many greetings open one port.
void Rail::greet() {
  if (state_ != State::greeting || mover.is_closing()) return;
  if (!std::exchange(has_greeted_, true)) {
    const Result<void> opened = attempt([&] { station_ ? void() : open_station(); });
    if (!opened) {
      tell(ControlType::greeting, bytes_of(Greeting{}), opened.message());
      return go_down(opened.message());
    }
    const Port& port = station_->port();
    tell(ControlType::greeting, bytes_of(Greeting{port.address(), station_->join(*this), port.is_card() ? 1U : 0U}));
  }
  if (!theirs_) return;
  if (theirs_->address.size == 0) return go_down(concat("at the peer, ", their_failure_));
  if ((theirs_->is_card != 0) != station_->port().is_card()) return go_down("only one side's card does RDMA by itself");
  if (const Result<void> added = attempt([&] { peer_ = station_->port().add_peer(theirs_->address); }); !added)
    return station_->port().is_closed() ? restart() : go_down(added.message());
  state_ = State::probing;
  send(nullptr, true);
}

void Rail::go_down(std::string reason) {
  const bool was_serving = std::exchange(is_serving_, false);
  state_ = State::resting;
  failure_ = std::move(reason);
  loop().set(tick_, backoff_.on_failure(Clock::now()));
  mover.on_down();
  if (was_serving) owner.sink->on_path_lost(concat("the rail on ", device.name, " is down: ", failure_));
  owner.on_rail_changed();
}

void Rail::tell(ControlType type, Bytes body, std::string_view reason) {
  const Envelope envelope{index_, epoch_};
  const Bytes text = std::as_bytes(std::span{reason.substr(0, 400)});
  std::byte* at = owner.control.append(type, sizeof envelope + body.size() + text.size());
  put_bytes(put_bytes(put_bytes(at, bytes_of(envelope)), body), text);
  owner.control.flush_soon();
}

ProtocolViolation Rail::on_control(ControlType type, std::uint64_t epoch, Bytes body) {
  if (type == ControlType::greeting) {
    Greeting greeting;
    if (!take_front(body, greeting) || !greeting.address.is_well_formed() || epoch > UINT64_MAX / 2 ||
        (epoch == epoch_ && theirs_))
      return failover::malformed_packet;
    if (epoch < epoch_) return nullptr;
    if (epoch > epoch_) restart();
    epoch_ = epoch;
    theirs_ = greeting;
    their_failure_ = failover::reason_in(body);
    mover.on_peer_agreed();
    loop().defer(greet_);
    return nullptr;
  }
  // The flush is owed for writes that have landed, in whatever epoch.
  if (epoch != epoch_ && type != ControlType::flush_to_gpu) return nullptr;
  if (type == ControlType::roll_call) {
    tell(ControlType::present);
  } else if (type == ControlType::present) {
    flow_.roll_calls += std::exchange(flow_.awaits_present, false) ? 1 : 0;
  } else if (!mover.on_control(type, body)) {
    return failover::malformed_packet;
  }
  return nullptr;
}

// Messages.

void Rail::post(Request& request) {
  request.mark |= epoch_ << epoch_shift;
  ++flow_.requests;
  ++owner.metrics.work_requests;
  ++owner.metrics.doorbells;
  request.peer = peer_.value_or(FI_ADDR_NOTAVAIL);
  station_->post(request);
  keep_watch();
  // Nothing tells such a port that it has a write or a read to serve, and a message keeps it alert for a while.
  if (request.kind == Work::Kind::send || station_->has_wake_ups() || station_->port().is_card()) return;
  const Clock::time_point now = Clock::now();
  if (now - nudged_at_ < std::chrono::milliseconds{1}) return;
  nudged_at_ = now;
  flow_.owes_answer = true;
  answer();
}

/// False if no buffer can be had until a request has completed.
bool Rail::send(const failover::Packet* packet, bool wants_answer) {
  Request* request = nullptr;
  try {
    request = &station_->prepare(*this, Work::Kind::send, true, owner.metrics);
  } catch (const Exception&) {
    keep_watch();
    return false;
  }
  if (!owner.is_holding_back) flow_.told = flow_.taken.first_missing;
  flow_.owes_answer = false;
  const MessageHead head{theirs_->token, flow_.sent, flow_.told, wants_answer || !is_ready() ? 1U : 0U,
                         flow_.has_heard ? 1U : 0U};
  const Bytes body = packet != nullptr ? Bytes{packet->data, packet->used} : Bytes{};
  put_bytes(put_bytes(request->buffer->data, bytes_of(head)), body);
  request->local.iov_len = sizeof head + body.size();
  request->mark = packet != nullptr ? flow_.sent++ : no_packet;
  post(*request);
  return true;
}

std::size_t Rail::transmit(List<failover::Packet>& unsent, List<failover::Packet>& in_flight) {
  for (; flow_.released != flow_.acknowledged; ++flow_.released) owner.packets.release(in_flight.front());
  std::size_t count = 0;
  for (; !unsent.empty() && flow_.sent - flow_.acknowledged < MessageHead::window && send(&unsent.front(), false);
       ++count)
    in_flight.push_back(*pop_front(unsent));
  return count;
}

void Rail::answer_if_due() {
  flow_.owes_answer |= !owner.is_holding_back && flow_.taken.first_missing - flow_.told >= MessageHead::window / 4;
  if (flow_.owes_answer) loop().defer(answer_);
}

/// One at a time, so that a peer which only asks piles nothing up here.
void Rail::answer() {
  if (flow_.owes_answer && !flow_.is_answering && peer_) flow_.is_answering = send(nullptr, false);
}

void Rail::probe() {
  if (!is_ready()) return;
  flow_.is_doubted = true;
  send(nullptr, true);
}

void Rail::on_message(const MessageHead& head, Bytes packet) {
  if (state_ == State::resting) return;
  const auto is_ahead = [](std::uint32_t number, std::uint32_t of) {
    return static_cast<std::int32_t>(number - of) > 0;
  };
  if (is_ahead(head.taken, flow_.sent) || (!packet.empty() && head.number - flow_.told >= MessageHead::window))
    return owner.fail(error_for("sent more packets than it has credits for"));
  flow_.has_heard = true;
  flow_.is_doubted = false;
  flow_.silent_ticks = 0;
  flow_.owes_answer |= head.wants_answer != 0;
  if (head.has_heard != 0 && state_ == State::probing) {
    state_ = State::ready;
    is_serving_ = true;
    backoff_.on_connected(Clock::now());
    station_->port().on_peer_attached();
    owner.on_rail_changed();
    mover.on_ready();
  }
  if (is_ahead(head.taken, flow_.acknowledged)) {
    while (flow_.acknowledged != head.taken) flow_.left.add(flow_.acknowledged++);
    owner.sink->on_room();
  }
  if (!packet.empty()) {
    flow_.taken.add(head.number);
    owner.sink->on_frame(packet);
  }
  answer_if_due();
}

void Rail::on_done(const Request& request) {
  ++owner.metrics.completions;
  const bool is_current = (request.mark ^ (epoch_ << epoch_shift)) >> epoch_shift == 0;
  if (is_current) --flow_.requests;
  // While it probes, the peer may be replacing its port, and the next tick tries again.
  const bool has_failed = request.error != 0 && is_current && is_ready();
  if (request.kind != Work::Kind::send) {
    flow_.silent_ticks = 0;
    mover.on_done(request, has_failed);
  } else if (is_current && (request.mark & no_packet) != 0) {
    flow_.is_answering = false;
    answer_if_due();
  } else if (is_current && request.error == 0) {
    flow_.left.add(static_cast<std::uint32_t>(request.mark));
    owner.sink->on_room();
  }
  if (has_failed && is_ready()) restart();
}

// The watch runs while the rail waits for anything.

void Rail::keep_watch() {
  if (!tick_.is_set()) loop().set(tick_, owner.environment.config.path_timeout / ticks_per_timeout);
}

void Rail::on_tick() {
  if (state_ == State::resting) return restart();
  if (state_ == State::probing) {
    if (flow_.roll_calls >= ticks_per_timeout) return go_down("the peer runs, and the fabric carries nothing");
    if (!std::exchange(flow_.awaits_present, true)) tell(ControlType::roll_call);
    if (flow_.requests == 0) send(nullptr, true);
    return keep_watch();
  }
  if (!is_ready()) return;
  if (flow_.requests == 0 && flow_.sent == flow_.acknowledged && !flow_.is_doubted) {
    flow_.silent_ticks = 0;
    return;
  }
  if (++flow_.silent_ticks == 2) send(nullptr, true);
  if (flow_.silent_ticks <= ticks_per_timeout) return keep_watch();
  // In doubt the control channel may be silent too, and then no greeting would ever be answered.
  const bool is_dead = flow_.is_doubted;
  restart();
  if (is_dead) go_down("it has been silent for WEFT_PATH_TIMEOUT");
}

}  // namespace weft::detail::fabric
