// The listening side of a handshake, and of a join.
#include "transports/connect/server_handshake.hpp"

#include "engine/observe/log.hpp"
#include "engine/support/assert.hpp"
#include "transports/connect/transport_negotiator.hpp"

namespace weft::detail {
namespace {
/// A fleet that keeps trying with the wrong secret must not fill the log.
constexpr std::chrono::seconds between_warnings{1};
}  // namespace

ServerHandshake::ServerHandshake(ListenerState& listener, Fd socket)
    : listener_(listener),
      name_(Address::peer_of(socket.get()).text()),
      channel_(listener.environment.loop, std::move(socket)),
      unidentified_(std::in_place, listener.unidentified, Clock::now() - time_queued(channel_.socket())),
      task_(listener.environment.loop, run(), listener.environment.config.connect_timeout,
            [this](const Error& failure) { on_end(failure); }) {}

ServerHandshake::~ServerHandshake() {
  if (is_join_target_) listener_.join_registry->erase(tcp_.token);
}

Coroutine ServerHandshake::run() {
  co_await channel_.next();
  const WireMessage opening = channel_.message();
  std::optional<SessionKey> session;
  if (const std::vector<Digest> keys = keys_to_prove(); !keys.empty()) {
    const auto challenge = WireMessage::of(Challenge{random_value<Nonce>()});
    channel_.send(challenge);
    unidentified_->asked_at = Clock::now();
    co_await channel_.next();
    Authenticator authenticator{Party::listening, keys, opening, challenge};
    session = check_proof(authenticator);
  }
  unidentified_.reset();
  if (purpose_ == Purpose::join) co_return join(opening.take<tcp::Join>());
  if (session) {
    channel_.enable_signing(Party::listening, *session);
    co_await channel_.next();
  }

  const Environment& environment = listener_.environment;
  const auto hello = take_answer<Hello>(channel_);
  check_versions(hello.side.version, wire_version);
  check_room();
  TransportNegotiator negotiator{environment, hello.side, session};
  channel_.send(welcome(session));
  co_await channel_.next();
  while (channel_.message().holds<TransportStep>()) {
    if (const auto reply = negotiator.on_step(channel_.message())) channel_.send(*reply);
    co_await channel_.next();
  }
  take_answer<Done>(channel_);
  negotiator.check();

  // The handshake takes its slot this late, so that clients which stall cannot use the limit up.
  check_room();
  std::optional<ConnectionSlot> slot{std::in_place, listener_.connection_counts};
  Connection connection = negotiator.conclude(name_, hello.worker);
  channel_.send(Ready{});
  if (negotiator.needs_tcp_lane()) {
    tcp_.message_socket = channel_.release();
    std::unique_ptr<Lane> lane = tcp::make_lane(environment, std::move(tcp_));
    is_join_target_ = false;  // The lane has taken the registry entry over.
    negotiator.add_tcp_lane(connection, std::move(lane));
    auto* starting = dynamic_cast<StartingLane*>(connection.lanes.front().get());
    if (starting != nullptr) co_await *starting;
  }
  // The connection is handed over in this turn and not from `on_end`: the peer already counts as connected, and the
  // listener could be closed in between.
  slot.reset();
  listener_.on_connection(std::move(connection));
}

std::vector<Digest> ServerHandshake::keys_to_prove() {
  const WireMessage& opening = channel_.message();
  if (opening.holds<tcp::Join>()) {
    purpose_ = Purpose::join;
    const std::optional<Digest>& key = join_target_for(opening.take<tcp::Join>()).key;
    return key ? std::vector{*key} : std::vector<Digest>{};
  }
  const auto hello = opening.take<Hello>();
  if (opening.body().size() < sizeof wire_version)
    make_error(Errc::protocol_error, "its hello names no version").raise();
  purpose_ = Purpose::handshake;
  check_versions(hello.side.version, wire_version);
  const std::vector<Digest>& secrets = listener_.environment.config.secrets;
  if (secrets.empty() != (hello.side.has_secret == 0)) {
    make_error(Errc::connection_refused, "the ", secrets.empty() ? "connecting" : "listening",
               " side has a secret, and the ", secrets.empty() ? "listening" : "connecting",
               " side has none. Give both the same WEFT_SECRET or WEFT_SECRET_FILE.")
        .raise();
  }
  return secrets;
}

SessionKey ServerHandshake::check_proof(Authenticator& authenticator) {
  const std::optional<SessionKey> session = authenticator.check(take_answer<Proof>(channel_));
  if (!session) {
    Error{Errc::connection_refused, purpose_ == Purpose::join
                                        ? "it asked to join an endpoint that is not its own"
                                        : "the connecting side's secret is not the listening side's. Give both the "
                                          "same WEFT_SECRET or WEFT_SECRET_FILE."}
        .raise();
  }
  channel_.send(authenticator.proof());
  return *session;
}

void ServerHandshake::check_room() const {
  const unsigned limit = listener_.environment.config.max_connections;
  if (listener_.connection_counts.connections < limit) return;
  make_error(Errc::limit_exceeded, "the listening worker has ", limit,
             " connections, which is its WEFT_MAX_CONNECTIONS. Try again later, or raise the limit there.")
      .raise();
}

Welcome ServerHandshake::welcome(const std::optional<SessionKey>& session) {
  Welcome message{
      .side = Introduction::of(listener_.environment),
      .token = random_value<ContextId>(),
      .rails = tcp::offer_rails(listener_.bound, Address::local_of(channel_.socket()), listener_.environment.config),
      .worker = listener_.environment.worker_name};

  WEFT_ASSERT(!is_join_target_);
  tcp_.token = message.token;
  tcp_.join_registry = listener_.join_registry;
  is_join_target_ = true;
  tcp::JoinTarget& target = (*tcp_.join_registry)[tcp_.token];
  target.key = join_key(session);
  target.take = [this](tcp::JoinedSocket path) {
    if (path.join.socket.index != 0 && tcp_.paths.size() < tcp::PathRole::max_index)
      tcp_.paths.push_back(std::move(path));
  };
  return message;
}

tcp::JoinTarget& ServerHandshake::join_target_for(const tcp::Join& request) const {
  const auto target = listener_.join_registry->find(request.token);
  if (target == listener_.join_registry->end())
    make_error(Errc::connection_refused, "it asked to join an endpoint that does not exist").raise();
  if (!target->second.is_fresh(request.socket))
    make_error(Errc::connection_refused, "it asked to join as a socket that has joined before, or cannot").raise();
  return target->second;
}

void ServerHandshake::join(const tcp::Join& request) {
  // The target is looked up again, because the endpoint may have ended during the proof.
  tcp::JoinTarget& target = join_target_for(request);
  target.last_epochs[request.socket.index] = request.socket.epoch;
  channel_.send(tcp::Joined{});
  target.take({request, channel_.release()});
}

void ServerHandshake::drop_if_silent_since(Clock::time_point time) {
  if (unidentified_ && unidentified_->asked_at < time)
    on_end(make_error(Errc::timed_out, "the connecting side was silent while others waited for its place"));
}

void ServerHandshake::on_end(const Error& failure) {
  const std::unique_ptr<ServerHandshake> self{this};
  if (!failure) return;
  const bool is_stray = purpose_ == Purpose::unknown || channel_.is_broken() || failure.code() == Errc::timed_out;
  ++(is_stray ? listener_.connection_counts.strays_dropped : listener_.connection_counts.connections_refused);
  if (purpose_ == Purpose::handshake) reject(channel_, failure);
  const Config& config = listener_.environment.config;
  const std::string line =
      concat(is_stray ? "dropped" : "refused", " a connection from ", name_, ": ", failure.message());
  // A join is often refused for no worse reason than that its endpoint has just ended.
  if (is_stray || purpose_ == Purpose::join || Clock::now() < listener_.next_warning)
    return log(config, LogLevel::info, line);
  listener_.next_warning = time_after(between_warnings);
  // A wrong version or secret is a warning, because retrying cannot cure it and no future on this side reports it.
  const bool is_mistake = failure.code() == Errc::protocol_error || failure.code() == Errc::connection_refused;
  is_mistake ? log(config, LogLevel::warning, line) : log_trouble(config, line);
}

}  // namespace weft::detail
