// The listening side of a handshake, and of a join.
#include "transports/connect/server_handshake.hpp"

#include "engine/observe/log.hpp"
#include "engine/support/assert.hpp"
#include "transports/connect/transport_negotiator.hpp"
#include "transports/local/unix_socket.hpp"
#include "transports/net/sockets.hpp"

namespace weft::detail {
namespace {
/// A fleet that keeps trying with the wrong secret must not fill the log.
constexpr std::chrono::seconds between_warnings{1};
/// A dying client's sockets close one after the other.
constexpr std::chrono::milliseconds before_sweep{100};
}  // namespace

void ListenerState::sweep() const { local::remove_stale_sockets(environment.config.shm_directory); }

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
  if (channel_.message().holds<tcp::Knock>()) {
    purpose_ = Purpose::join;
    const auto knock = channel_.message().take<tcp::Knock>();
    unidentified_->asked_at = Clock::now();
    co_await channel_.secure(std::make_unique<TlsSession>(Party::listening, join_target_for(knock).key));
    unidentified_.reset();
    co_await channel_.next();
    co_return join(knock, channel_.message().take<tcp::Join>());
  }

  const auto opening = channel_.message().take<Opening>();
  if (channel_.message().body().size() < sizeof wire_version)
    make_error(Errc::protocol_error, "its first message names no version").raise();
  Result<Authenticator::Agreement> answer = attempt([&] { return listener_.authenticator.answer(opening); });
  // A client that has died has taken its key box along, and is no stranger for that.
  if (!answer && channel_.has_hung_up()) Error{Errc::connection_refused, "it left during the handshake"}.raise();
  purpose_ = Purpose::handshake;
  Authenticator::Agreement agreement = std::move(answer).value();
  channel_.send(agreement.terms);
  unidentified_->asked_at = Clock::now();
  co_await channel_.readable();
  if (channel_.is_message_next()) {  // The client does not accept the terms, and says why.
    co_await channel_.next();
    check_not_rejected(channel_.message());
  }
  co_await channel_.secure(std::move(agreement.session));
  co_await channel_.next();
  unidentified_.reset();

  const Environment& environment = listener_.environment;
  const auto hello = take_answer<Hello>(channel_);
  listener_.authenticator.confirm(opening, agreement);
  check_room();
  const bool is_direct = agreement.terms.proof == Proof::user && hello.from == Address::peer_of(channel_.socket()) &&
                         hello.to == Address::local_of(channel_.socket());
  TransportNegotiator negotiator{environment, hello.side, channel_.session(), is_direct};
  has_local_steps_ = negotiator.has_local_steps();
  channel_.send(welcome(is_direct));
  co_await channel_.next();
  while (channel_.message().holds<TransportStep>()) {
    if (const auto reply = negotiator.on_step(channel_.message())) channel_.send(*reply);
    has_local_steps_ = negotiator.has_local_steps();
    co_await channel_.next();
  }
  tcp_.round_trip_ns = take_answer<Done>(channel_).round_trip_ns;
  negotiator.check();

  // The handshake takes its slot this late, so that clients which stall cannot use the limit up.
  check_room();
  std::optional<ConnectionSlot> slot{std::in_place, listener_.connection_counts};
  Connection connection = negotiator.conclude(name_, hello.worker, agreement.terms.proof);
  channel_.send(Ready{});
  if (negotiator.needs_tcp_lane()) {
    negotiator.add_tcp_lane(connection, std::move(tcp_), channel_.release());
    is_join_target_ = false;  // The lane has taken the registry entry over.
    auto* starting = dynamic_cast<StartingLane*>(connection.lanes.front().get());
    if (starting != nullptr) co_await *starting;
  }
  // The connection is handed over in this turn and not from `on_end`: the peer already counts as connected, and the
  // listener could be closed in between.
  slot.reset();
  listener_.on_connection(std::move(connection));
}

void ServerHandshake::check_room() const {
  const std::uint64_t most_left =
      std::max<std::uint64_t>(listener_.environment.config.max_unexpected * 8 * kib, 16 * mib);
  if (listener_.connection_counts.left_unreceived > most_left) {
    make_error(
        Errc::limit_exceeded, "peers that have gone left the listening worker more than ", size_text(most_left),
        " of messages and notes. It takes new peers once it has received some, or with a higher WEFT_MAX_UNEXPECTED.")
        .raise();
  }
  const unsigned limit = listener_.environment.config.max_connections;
  if (listener_.connection_counts.connections < limit) return;
  make_error(Errc::limit_exceeded, "the listening worker has ", limit,
             " connections, which is its WEFT_MAX_CONNECTIONS. Try again later, or raise the limit there.")
      .raise();
}

Welcome ServerHandshake::welcome(bool is_direct) {
  Welcome message{
      .side = Introduction::of(listener_.environment),
      .token = random_value<ContextId>(),
      .rails = tcp::offer_rails(listener_.bound, Address::local_of(channel_.socket()), listener_.environment.config),
      .worker = listener_.environment.worker_name,
      .is_direct = static_cast<std::uint64_t>(is_direct)};

  WEFT_ASSERT(!is_join_target_);
  tcp_.token = message.token;
  tcp_.join_registry = listener_.join_registry;
  is_join_target_ = true;
  tcp::JoinTarget& target = (*tcp_.join_registry)[tcp_.token];
  target.key = join_key(channel_.session());
  target.take = [this](tcp::JoinedSocket path) {
    if (path.join.socket.index != 0 && tcp_.paths.size() < tcp::PathRole::max_index)
      tcp_.paths.push_back(std::move(path));
  };
  return message;
}

tcp::JoinTarget& ServerHandshake::join_target_for(const tcp::Knock& knock) const {
  const auto target = listener_.join_registry->find(knock.token);
  if (target == listener_.join_registry->end())
    make_error(Errc::connection_refused, "it asked to join an endpoint that does not exist").raise();
  return target->second;
}

void ServerHandshake::join(const tcp::Knock& knock, const tcp::Join& request) {
  // The target is looked up again, because the endpoint may have ended during the proof.
  tcp::JoinTarget& target = join_target_for(knock);
  if (!target.is_fresh(request.socket))
    make_error(Errc::connection_refused, "it asked to join as a socket that has joined before, or cannot").raise();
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
  if (!config.shm_directory.empty() && !listener_.sweep_timer.is_set())
    listener_.environment.loop.set(listener_.sweep_timer, before_sweep);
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
