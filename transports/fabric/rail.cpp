// A rail's epochs, its window of packets, and the watch for silence.
#include "transports/fabric/rail.hpp"

#include <rdma/fi_errno.h>

#include "engine/support/text.hpp"

namespace weft::detail::fabric {
namespace {

/// In one WEFT_PATH_TIMEOUT.
constexpr unsigned ticks_per_timeout = 8;
/// For the first messages of an epoch. A spare that is dialled in vain costs only an endpoint.
constexpr std::chrono::milliseconds longest_probe{10};
/// Pieces arrive sooner, and cost the receiver a copy. A longer packet is part of a stream, which that would slow.
constexpr std::size_t most_in_pieces = 13 * kib;
/// A request's `label` is its epoch, and below that a packet's number or this bit.
constexpr std::uint64_t no_packet = std::uint64_t{1} << 32U;
constexpr unsigned epoch_shift = 33;

}  // namespace

void Rail::Arrivals::add(std::uint32_t number) noexcept {
  if (number - first_missing < MessageHead::window) later |= std::uint64_t{1} << (number - first_missing);
  for (; (later & 1U) != 0; later >>= 1U) ++first_missing;
}

Rail::Rail(RailOwner& its_owner, RailEnds its_ends, Device its_device)
    : owner(its_owner), ends(its_ends), device(std::move(its_device)) {}

/// A lane that was closed holds no buffers, so only one that is dropped without that waits here.
Rail::~Rail() {
  const auto leave = [&](Station& station) {
    if (mover.holds_buffers()) station.port().close_and_wait();
    station.leave(*this);
  };
  if (station_) {
    station_->detach(*this);
    leave(*station_);
  }
  for (const std::shared_ptr<Station>& station : closing_) leave(*station);
}

// Epochs.

void Rail::restart() {
  closing_.reserve(closing_.size() + 1);
  const bool was_ready = is_ready();
  ++epoch_;
  state_ = State::greeting;
  has_greeted_ = false;
  theirs_.reset();
  flow_ = {};
  peer_.reset();
  tick_.cancel();
  late_.cancel();
  if (station_) {
    if (!station_->port().is_card()) station_->port().close();
    station_->detach(*this);
    if (station_->port().is_closed()) closing_.push_back(std::move(station_));
  }
  mover.on_restart();
  loop().defer(greet_);
  if (was_ready) owner.on_rail_changed();
}

void Rail::on_news() {
  std::erase_if(closing_, [&](const std::shared_ptr<Station>& station) {
    if (station->is_finished()) station->leave(*this);
    return station->is_finished();
  });
  if (state_ == State::greeting) loop().defer(greet_);
  mover.on_registered();
}

void Rail::open_station() {
  if (station_) closing_.push_back(std::move(station_));
  station_ = owner.stations().open(loop(), device, owner.metrics);
}

/// It is deferred, so that a peer's many greetings open one port.
void Rail::greet() {
  if (state_ != State::greeting || mover.is_closing()) return;
  // In software the peer's writes may land until the last port is quiet, and the greeting says that they cannot.
  if (std::ranges::any_of(closing_, [](const auto& each) { return !each->port().is_card() && !each->is_finished(); }))
    return;
  if (!std::exchange(has_greeted_, true)) {
    std::uint64_t token = 0;
    const Result<void> opened = attempt([&] {
      if (!station_ || station_->port().is_closed()) open_station();
      token = station_->join(*this);
    });
    if (!opened) {
      tell(ControlType::greeting, bytes_of(Greeting{}), opened.message());
      return go_down(opened.message());
    }
    const Port& port = station_->port();
    tell(ControlType::greeting,
         bytes_of(Greeting{port.address(), token, port.is_card() ? 1U : 0U, station_->mark_credit()}));
  }
  if (!theirs_) return;
  if (theirs_->address.size == 0) return go_down(concat("at the peer, ", their_failure_));
  if ((theirs_->is_card != 0) != station_->port().is_card()) return go_down("only one side's card does RDMA by itself");
  if (const Result<void> added = attempt([&] { peer_ = station_->add_peer(theirs_->address); }); !added)
    return station_->port().is_closed() ? restart() : go_down(added.message());
  state_ = State::probing;
  if (station_->port().carries_marks())
    flow_.marks_out.credit = static_cast<std::uint16_t>(std::min(theirs_->marks, 1024U));
  if (is_serving_) loop().set(late_, probe_pause_ = longest_probe);
  send(nullptr, true);
}

void Rail::on_late() {
  station_->drain();  // The worker may not have been driven for a while.
  if (state_ != State::probing) return;
  loop().set(late_, probe_pause_ *= 2);
  if (flow_.requests == 0) send(nullptr, true);
  if (!std::exchange(is_late_, true)) owner.on_rail_changed();
}

void Rail::go_down(std::string reason) {
  const bool was_serving = std::exchange(is_serving_, false);
  state_ = State::resting;
  late_.cancel();
  failure_ = std::move(reason);
  loop().set(tick_, backoff_.on_failure(Clock::now()));
  mover.on_down();
  if (was_serving) owner.sink->on_path_lost(concat("the rail on ", device.name, " is down: ", failure_));
  owner.on_rail_changed();
}

void Rail::tell(ControlType type, Bytes body, std::string_view reason) {
  const Envelope envelope{ends, epoch_};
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
  if (type == ControlType::marked) return on_marked(body) ? nullptr : failover::malformed_packet;
  if (type == ControlType::roll_call) {
    tell(ControlType::present);
  } else if (type == ControlType::present) {
    flow_.roll_calls += std::exchange(flow_.awaits_present, false) ? 1 : 0;
  } else if (!mover.on_control(type, body)) {
    return failover::malformed_packet;
  }
  return nullptr;
}

// Marks.

Mark Rail::next_mark(std::uint8_t slot) noexcept {
  flow_.marks_out.on_posted();
  return {static_cast<std::uint32_t>(theirs_->token & Mark::client_mask), slot};
}

void Rail::on_mark(const Mark& mark) {
  on_landed(flow_.marks_in.on(mark));
  answer_if_due();
}

bool Rail::on_marked(Bytes body) {
  MarkedChunk chunk;
  if (!take_front(body, chunk) || chunk.slot >= Mark::slots || chunk.tally > Chunk::max_tally) return false;
  on_landed(flow_.marks_in.on(chunk));
  return true;
}

void Rail::on_landed(const std::optional<MarkedChunk>& chunk) {
  if (chunk && mover.flush_to_gpu(chunk->key)) owner.sink->on_landed(chunk->tally, 1);
}

// Messages.

void Rail::queue(Request& request) {
  request.label |= epoch_ << epoch_shift;
  ++flow_.requests;
  ++owner.metrics.work_requests;
  ++owner.metrics.doorbells;
  request.peer = peer_.value_or(FI_ADDR_NOTAVAIL);
  station_->queue(request);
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
  if (!owner.is_holding_back) flow_.told = flow_.taken.first_missing;
  flow_.marks_told = flow_.marks_in.heard;
  MessageHead head{.token = theirs_->token,
                   .number = flow_.sent,
                   .taken = flow_.told,
                   .marks_heard = flow_.marks_told,
                   .wants_answer = static_cast<std::uint8_t>(wants_answer || !is_ready()),
                   .has_heard = static_cast<std::uint8_t>(flow_.has_heard)};
  std::span<std::byte> rest = packet != nullptr ? std::span{packet->data, packet->used} : std::span<std::byte>{};
  const std::size_t most_injected = rest.size() <= most_in_pieces ? station_->port().most_injected() : 0;
  bool has_left = false;
  do {
    const std::span piece = most_injected != 0 ? rest.first(std::min(rest.size(), most_injected - sizeof head)) : rest;
    rest = rest.subspan(piece.size());
    head.bytes_after = static_cast<std::uint16_t>(rest.size());
    has_left = most_injected != 0 && try_inject(head, piece);
    if (!has_left) {
      Request* request = nullptr;
      try {
        request = &station_->prepare(*this, Work::Kind::send, true, owner.metrics);
      } catch (const Exception&) {
        keep_watch();
        return false;
      }
      put_bytes(put_bytes(request->buffer->data, bytes_of(head)), piece);
      request->local.iov_len = sizeof head + piece.size();
      request->label = packet != nullptr && rest.empty() ? flow_.sent : no_packet;
      queue(*request);
      station_->flush(*this);
    }
    head.bytes_before = static_cast<std::uint16_t>(head.bytes_before + piece.size());
  } while (!rest.empty());
  flow_.owes_answer = false;
  if (packet != nullptr && has_left) flow_.left.add(flow_.sent);
  if (packet != nullptr) ++flow_.sent;
  return true;
}

/// It sends a piece from where it lies, and borrows the bytes before it for the head.
bool Rail::try_inject(const MessageHead& head, std::span<std::byte> piece) {
  std::array<std::byte, sizeof head> borrowed;
  std::byte* first = piece.empty() ? borrowed.data() : piece.data() - sizeof head;
  if (head.bytes_before != 0) std::memcpy(borrowed.data(), first, sizeof head);
  put_bytes(first, bytes_of(head));
  const bool has_left = station_->inject(*this, {first, sizeof head + piece.size()}, peer_.value_or(FI_ADDR_NOTAVAIL));
  if (head.bytes_before != 0) std::memcpy(first, borrowed.data(), sizeof head);
  if (!has_left) return false;
  injected_in_turn_ = loop().turns();
  ++owner.metrics.work_requests;
  ++owner.metrics.inline_requests;
  ++owner.metrics.doorbells;
  keep_watch();
  return true;
}

std::size_t Rail::transmit(List<failover::Packet>& unsent, List<failover::Packet>& in_flight) {
  std::size_t count = 0;
  for (; !unsent.empty() && flow_.sent - flow_.acknowledged < MessageHead::window && send(&unsent.front(), false);
       ++count)
    in_flight.push_back(*pop_front(unsent));
  flow_.wants_room = !unsent.empty();
  for (; flow_.released != flow_.acknowledged; ++flow_.released) owner.packets.release(in_flight.front());
  return count;
}

void Rail::answer_if_due() {
  flow_.owes_answer |= !owner.is_holding_back && flow_.taken.first_missing - flow_.told >= MessageHead::window / 4;
  flow_.owes_answer |= static_cast<std::uint16_t>(flow_.marks_in.heard - flow_.marks_told) >= 16;
  if (flow_.owes_answer) loop().defer(answer_);
}

/// One at a time, so that a peer which only asks piles nothing up here.
void Rail::answer() {
  if (!flow_.owes_answer || flow_.is_answering || !peer_) return;
  const unsigned before = flow_.requests;
  send(nullptr, false);
  flow_.is_answering = flow_.requests != before;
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
  flow_.marks_out.on_heard(head.marks_heard);
  if (head.has_heard != 0 && state_ == State::probing) {
    state_ = State::ready;
    is_serving_ = true;
    is_late_ = false;
    late_.cancel();
    backoff_.on_connected(Clock::now());
    station_->port().on_peer_attached();
    owner.on_rail_changed();
    mover.on_ready();
  }
  if (is_ahead(head.taken, flow_.acknowledged)) {
    // An answer that nothing waits for can have its packets released behind the next send, and not ahead of it.
    const bool is_awaited = packet.empty() || flow_.wants_room || unfinished() != 0 || mover.is_closing();
    while (flow_.acknowledged != head.taken) flow_.left.add(flow_.acknowledged++);
    if (is_awaited) owner.sink->on_room();
  }
  if (!packet.empty()) {
    flow_.taken.add(head.number);
    owner.sink->on_frame(packet);
  }
  answer_if_due();
}

void Rail::on_done(const Request& request) {
  ++owner.metrics.completions;
  const bool is_current = (request.label ^ (epoch_ << epoch_shift)) >> epoch_shift == 0;
  if (is_current) --flow_.requests;
  // The answer to a greeting shows that the network holds no more of a write only if the write had ended before.
  if (request.error == FI_ESHUTDOWN && request.kind == Work::Kind::write && has_greeted_ && !mover.is_closing())
    restart();
  // While it probes, the peer may be replacing its port, and the next tick tries again.
  const bool has_failed = request.error != 0 && is_current && is_ready();
  if (request.kind != Work::Kind::send) {
    flow_.silent_ticks = 0;
    mover.on_done(request, has_failed);
  } else if (is_current && (request.label & no_packet) != 0) {
    flow_.is_answering = false;
    answer_if_due();
  } else if (is_current && request.error == 0) {
    flow_.left.add(static_cast<std::uint32_t>(request.label));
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
