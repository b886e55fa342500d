// Taking the transports through their steps, and explaining the outcome.
#include "transports/connect/transport_negotiator.hpp"

#include "engine/support/assert.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

using TransportRole = Transport::Role;
using DeclineReason = WireText<640>;

/// Why the introductions rule a transport out, or empty if they do not. Both sides come to the same result.
std::string why_ruled_out(const Transport::Traits& traits, const Introduction& mine, const Introduction& theirs,
                          bool is_same_host) {
  const Introduction::AllowedTransport* here = mine.find(traits.name);
  const Introduction::AllowedTransport* there = theirs.find(traits.name);
  if (here == nullptr || there == nullptr) return "one side's WEFT_TRANSPORTS leaves it out";
  if (here->is_available == 0 || there->is_available == 0)
    return traits.hardware.empty() ? "one side cannot use it" : concat("one side has no ", traits.hardware);
  return traits.is_host_local && !is_same_host ? "the peer is on another host" : "";
}

[[noreturn]] void refuse_step() {
  make_error(Errc::protocol_error, "the peer sent a transport's part of the handshake out of turn").raise();
}

}  // namespace

TransportNegotiator::TransportNegotiator(const Environment& environment, const Introduction& peer,
                                         const TlsSession& session, bool is_direct)
    : environment_(environment), introduction_(peer), session_(session), is_direct_(is_direct) {
  const Introduction mine = Introduction::of(environment);
  peer_.context = peer.context;
  peer_.has_gpu_driver = peer.has_gpu_driver != 0;
  // If a side does not know its host, trying a host-local transport is the way to find out.
  peer_.is_on_this_host = peer.host.text() == mine.host.text() || peer.host.text().empty() || mine.host.text().empty();
  candidates_.reserve(environment.transports.size());
  for (const auto& [transport, state] : environment.transports) {
    std::string reason = why_ruled_out(transport->traits, mine, peer, peer_.is_on_this_host);
    const State first = reason.empty() ? State::untried : State::ruled_out;
    if (reason.empty()) reason = "the connecting side did not ask for it";
    candidates_.push_back({transport, state.get(), first, std::move(reason), nullptr});
    if (transport->traits.role == TransportRole::bootstrap) tcp_ = &candidates_.back();
  }
  WEFT_ASSERT(tcp_ != nullptr);
  peer_.may_use_tcp = tcp_->state != State::ruled_out;
}

bool TransportNegotiator::may_start(const Candidate& candidate) const noexcept {
  return candidate.state == State::untried && &candidate != tcp_ &&
         (frame_carrier_ == nullptr || !candidate.transport->carries_frames());
}

void TransportNegotiator::start(Candidate& candidate) {
  Environment environment = environment_;
  environment.transport_state = candidate.worker_state;
  PeerInfo peer = peer_;
  peer.key = session_.export_key(concat("transport ", candidate.traits().name));
  candidate.negotiation = candidate.transport->negotiate(environment, peer);
}

void TransportNegotiator::move_to(Candidate& candidate, State state, std::string reason) {
  candidate.state = state;
  candidate.reason = std::move(reason);
  current_ = state == State::agreed || state == State::declined ? nullptr : &candidate;
  if (state == State::declined) candidate.negotiation.reset();
  if (state == State::agreed && candidate.transport->carries_frames()) {
    WEFT_ASSERT(frame_carrier_ == nullptr);
    frame_carrier_ = &candidate;
  }
}

WireMessage TransportNegotiator::run_step(Candidate& candidate, State then,
                                          const std::function<HandshakeSection()>& step) {
  const Result<HandshakeSection> section = attempt(step);
  move_to(candidate, section ? then : State::declined, section.message());
  if (section) return TransportStep{candidate.traits().name, 0}.with(*section);
  return TransportStep{candidate.traits().name, 1}.with(HandshakeSection::of(DeclineReason{candidate.reason}));
}

std::optional<WireMessage> TransportNegotiator::next_request() {
  WEFT_ASSERT(!is_in_turn());
  const auto next = std::ranges::find_if(candidates_, [&](const Candidate& each) { return may_start(each); });
  if (next == candidates_.end()) return std::nullopt;
  return run_step(*next, State::awaits_offer, [&] {
    start(*next);
    return HandshakeSection{};
  });
}

std::optional<WireMessage> TransportNegotiator::on_step(const WireMessage& message) {
  check_not_rejected(message);
  const auto step = message.take<TransportStep>();
  const HandshakeSection section{message.body().subspan(std::min(sizeof step, message.body().size()))};
  const auto named = std::ranges::find_if(
      candidates_, [name = step.transport.text()](const Candidate& each) { return each.traits().name == name; });
  if (named == candidates_.end() || (is_in_turn() ? &*named != current_ : !may_start(*named))) refuse_step();
  Candidate& candidate = *named;

  if (step.is_declined != 0) {
    const bool is_connecting = candidate.state == State::awaits_offer || candidate.state == State::awaits_confirmation;
    move_to(candidate, State::declined,
            concat(is_connecting ? "at the listening side, " : "the connecting side says: ",
                   section.as<DeclineReason>().text()));
    return std::nullopt;
  }
  switch (candidate.state) {
    case State::untried:
      return run_step(candidate, State::awaits_answer, [&] {
        start(candidate);
        return candidate.negotiation->offer();
      });
    case State::awaits_offer:
      return run_step(candidate, State::awaits_confirmation, [&] { return candidate.negotiation->answer(section); });
    case State::awaits_answer:
      return run_step(candidate, State::awaits_completion, [&] { return candidate.negotiation->confirm(section); });
    case State::awaits_confirmation:
      return run_step(candidate, State::agreed, [&] { return candidate.negotiation->complete(section); });
    default:
      WEFT_ASSERT(candidate.state == State::awaits_completion);
      candidate.negotiation->finish(section);
      move_to(candidate, State::agreed);
      return std::nullopt;
  }
}

std::vector<Fallback> TransportNegotiator::fallbacks() const {
  const std::string_view chosen = (frame_carrier_ != nullptr ? frame_carrier_ : tcp_)->traits().name;
  std::vector<Fallback> all;
  for (const Candidate& each : candidates_) {
    if (each.state == State::agreed) std::ranges::move(each.negotiation->fallbacks(), std::back_inserter(all));
    if (each.state != State::declined || !each.transport->carries_frames()) continue;
    all.push_back({concat(chosen, " stands in for ", each.traits().name,
                          each.traits().is_host_local ? ", though the peer is on this host: " : ": ", each.reason)});
  }
  return all;
}

void TransportNegotiator::check() const {
  if (is_in_turn()) refuse_step();
  if (frame_carrier_ == nullptr && !peer_.may_use_tcp) {
    std::string reasons;
    for (const Candidate& each : candidates_) {
      if (each.transport->carries_frames()) reasons += concat(" No ", each.traits().name, ": ", each.reason, ".");
    }
    make_error(Errc::unreachable, "the two sides share no lane.", reasons, " Check WEFT_TRANSPORTS on both.").raise();
  }
  if (environment_.config.allow_fallback) return;
  for (const Fallback& fallback : fallbacks()) {
    if (fallback.is_refusable)
      make_error(Errc::fallback_forbidden, "WEFT_FALLBACK is error, and ", fallback.reason).raise();
  }
}

bool TransportNegotiator::has_local_steps() const noexcept {
  return std::ranges::any_of(candidates_, [](const Candidate& each) {
    return each.traits().is_host_local && each.state > State::ruled_out && each.state < State::declined;
  });
}

bool TransportNegotiator::needs_tcp_lane() const noexcept {
  return frame_carrier_ == nullptr || frame_carrier_->traits().role == TransportRole::over_tcp;
}

bool TransportNegotiator::encrypts_tcp() const noexcept {
  return !is_direct_ && !(environment_.config.trusts_network && introduction_.trusts_network != 0);
}

std::string TransportNegotiator::describe_encryption() const {
  const Transport::Traits& traits = (frame_carrier_ != nullptr ? frame_carrier_ : tcp_)->traits();
  if (traits.is_host_local || (frame_carrier_ == nullptr && is_direct_))
    return "not encrypted: data stays on this host";
  if (frame_carrier_ != nullptr) return concat("not encrypted: ", traits.name, " carries data in clear");
  return encrypts_tcp() ? "encrypted with TLS 1.3" : "not encrypted: WEFT_NETWORK is trusted on both sides";
}

Connection TransportNegotiator::conclude(std::string name, const WireName& worker, Proof proof) {
  WEFT_ASSERT(!is_in_turn());
  Connection connection{.name = std::move(name),
                        .worker_name = worker.text(),
                        .context = peer_.context,
                        .message_credit = introduction_.max_unexpected,
                        .byte_credit = introduction_.eager_credit,
                        .lanes = {},
                        .fallbacks = {},
                        .may_use_gpus = environment_.gpu_support != nullptr || peer_.has_gpu_driver,
                        .no_gpu_lane = {},
                        .security = concat(describe(proof, session_), "\n", describe_encryption())};
  for (Fallback& fallback : fallbacks()) connection.fallbacks.push_back(std::move(fallback.reason));
  if (!needs_tcp_lane()) connection.lanes.push_back(frame_carrier_->negotiation->make_lane(nullptr));
  bool has_gpu_lane = false;
  for (const Candidate& each : candidates_) {
    if (each.transport->carries_frames()) continue;
    if (each.state == State::agreed) connection.lanes.push_back(each.negotiation->make_lane(nullptr));
    has_gpu_lane |= each.state == State::agreed;
    connection.no_gpu_lane = has_gpu_lane ? "" : each.reason;
  }
  return connection;
}

void TransportNegotiator::add_tcp_lane(Connection& connection, tcp::LaneSetup setup, SecuredSocket first) {
  WEFT_ASSERT(needs_tcp_lane());
  setup.message_socket = std::move(first.socket);
  if (encrypts_tcp()) setup.session = std::move(first.session);
  if (is_direct_) setup.round_trip_ns = 0;  // Any delay was that of a busy host.
  std::unique_ptr<Lane> tcp = tcp::make_lane(environment_, std::move(setup));
  connection.lanes.insert(connection.lanes.begin(), frame_carrier_ != nullptr
                                                        ? frame_carrier_->negotiation->make_lane(std::move(tcp))
                                                        : std::move(tcp));
}

}  // namespace weft::detail
