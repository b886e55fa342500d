// The listening side of a handshake, and of a join.
#include "transports/connect/server_handshake.hpp"

#include "engine/observe/log.hpp"
#include "transports/net/sockets.hpp"

namespace weft::detail {
namespace {
/// A fleet that keeps trying with the wrong secret must not fill the log.
constexpr std::chrono::seconds between_warnings{1};
}  // namespace

ServerHandshake::ServerHandshake(ListenerState& listener, Fd socket)
    : listener_(listener),
      name_(Address::peer_of(socket.get()).text()),
      conversation_(listener.environment.loop, std::move(socket)),
      stranger_(std::in_place, listener.strangers, Clock::now() - time_queued(conversation_.socket())),
      task_(listener.environment.loop, run(), listener.environment.config.connect_timeout,
            [this](const Error& failure) { on_end(failure); }) {}

ServerHandshake::~ServerHandshake() {
  if (holds_seat_) listener_.join_registry->erase(tcp_.token);
}

Coroutine ServerHandshake::run() {
  co_await conversation_.next();
  const WireMessage opening = conversation_.message();
  std::optional<SessionKey> session;
  if (const std::vector<Digest> keys = keys_to_prove(); !keys.empty()) {
    const auto challenge = WireMessage::of(Challenge{random_value<Nonce>()});
    conversation_.send(challenge);
    stranger_->asked_at = Clock::now();
    co_await conversation_.next();
    Authenticator authenticator{Party::listening, keys, opening, challenge};
    session = check_proof(authenticator);
  }
  stranger_.reset();
  if (purpose_ == Purpose::join) co_return join(opening.take<tcp::Join>());
  if (session) {
    conversation_.enable_signing(Party::listening, *session);
    co_await conversation_.next();
  }

  const Environment& environment = listener_.environment;
  const auto hello = take_answer<Hello>(conversation_);
  Negotiation negotiation{environment, hello.side, terms_for(hello)};
  check_room();
  conversation_.send(welcome(negotiation, session));
  const WireMessage& message = conversation_.message();
  co_await conversation_.next();
  if (door_ && negotiation.may_share_memory() && message.holds<ShmStep>()) {
    conversation_.send(negotiation.report(admit()));
    co_await conversation_.next();
  }
  if (door_ && negotiation.may_share_gpus() && message.holds<GpuStep>()) {
    conversation_.send(negotiation.report_gpu(admit()));
    co_await conversation_.next();
  }
  door_.reset();
  if (negotiation.may_use_cards() && message.holds<VerbsStep>()) {
    conversation_.send(negotiation.offer_ports());
    co_await conversation_.next();
  }
  const auto choice = take_answer<Choice>(conversation_);
  negotiation.hear(choice.verbs);
  negotiation.hear(choice.shm);
  negotiation.hear(choice.gpu);
  negotiation.check();

  // Only now, so that handshakes which stall keep nobody out.
  check_room();
  std::optional<ConnectionSlot> slot{std::in_place, listener_.connection_counts};
  Connection connection = negotiation.conclude(name_, hello.worker);
  conversation_.send(Ready{});
  if (!negotiation.has_shm()) {
    tcp_.message_socket = conversation_.release();
    std::unique_ptr<Lane> lane = tcp::make_lane(environment, std::move(tcp_));
    holds_seat_ = false;  // The lane has taken it over.
    verbs::StartingLane* starting = negotiation.add_network(connection, std::move(lane));
    if (starting != nullptr) co_await *starting;
  }
  // At once: the peer takes itself for connected, so the listener must not be able to go first.
  slot.reset();
  listener_.on_connection(std::move(connection));
}

std::vector<Digest> ServerHandshake::keys_to_prove() {
  const WireMessage& opening = conversation_.message();
  if (opening.holds<tcp::Join>()) {
    purpose_ = Purpose::join;
    const std::optional<Digest>& key = seat_for(opening.take<tcp::Join>()).key;
    return key ? std::vector{*key} : std::vector<Digest>{};
  }
  const auto hello = opening.take<Hello>();
  if (opening.body().size() < sizeof(Versions)) make_error(Errc::protocol_error, "its hello names no version").raise();
  purpose_ = Purpose::handshake;
  // A side without a secret answers as a release that knows of none does, and it is for the other to give up.
  const std::vector<Digest>& secrets = listener_.environment.config.secrets;
  if (!terms_for(hello).has(Feature::secret) && !secrets.empty()) {
    make_error(Errc::connection_refused,
               "the listening side has a secret, and the connecting side has none, or is a release that knows of "
               "none. Give both the same WEFT_SECRET or WEFT_SECRET_FILE.")
        .raise();
  }
  return secrets;
}

SessionKey ServerHandshake::check_proof(Authenticator& authenticator) {
  const std::optional<SessionKey> session = authenticator.check(take_answer<Proof>(conversation_));
  if (!session) {
    Error{Errc::connection_refused, purpose_ == Purpose::join
                                        ? "it asked to join an endpoint that is not its own"
                                        : "the connecting side's secret is not the listening side's. Give both the "
                                          "same WEFT_SECRET or WEFT_SECRET_FILE."}
        .raise();
  }
  conversation_.send(authenticator.proof());
  return *session;
}

Terms ServerHandshake::terms_for(const Hello& hello) const {
  return agree(hello.side.versions, hello.features, {}, features_of(listener_.environment.config));
}

void ServerHandshake::check_room() const {
  const unsigned limit = listener_.environment.config.max_connections;
  if (listener_.connection_counts.connections < limit) return;
  make_error(Errc::limit_exceeded, "the listening worker has ", limit,
             " connections, which is its WEFT_MAX_CONNECTIONS. Try again later, or raise the limit there.")
      .raise();
}

Welcome ServerHandshake::welcome(const Negotiation& negotiation, const std::optional<SessionKey>& session) {
  const Config& config = listener_.environment.config;
  Welcome message{
      .side = Introduction::of(listener_.environment),
      .token = random_value<ContextId>(),
      .door = {},
      .no_door = {},
      .rails = tcp::offer_rails(listener_.bound, Address::local_of(conversation_.socket()), list_interfaces(), config),
      .features = features_of(config),
      .worker = WireName::of(listener_.environment.worker_name)};
  if (negotiation.may_share_memory() || negotiation.may_share_gpus())
    message.door = std::string_view{concat("weft-", random_value<std::uint64_t>())};
  const JoinKeys keys{message, session, config};
  if (!keys.link.socket_name.empty()) {
    const Result<void> opened = attempt([&] { door_.emplace(keys.link); });
    if (!opened) message.door = {};
    message.no_door = std::string_view{opened.message()};
  }

  tcp_.token = message.token;
  tcp_.join_registry = listener_.join_registry;
  holds_seat_ = true;
  tcp::JoinTarget& seat = (*tcp_.join_registry)[tcp_.token];
  seat.key = keys.join_key;
  seat.take = [this](tcp::JoinedSocket path) {
    if (path.join.socket.index != 0 && tcp_.paths.size() < tcp::PathRole::max_index)
      tcp_.paths.push_back(std::move(path));
  };
  return message;
}

Result<std::shared_ptr<shm::RingLink>> ServerHandshake::admit() {
  return attempt([&] { return std::make_shared<shm::RingLink>(door_->accept(listener_.environment.domain)); });
}

tcp::JoinTarget& ServerHandshake::seat_for(const tcp::Join& request) const {
  const auto seat = listener_.join_registry->find(request.token);
  if (seat == listener_.join_registry->end())
    make_error(Errc::connection_refused, "it asked to join an endpoint that does not exist").raise();
  if (!seat->second.is_fresh(request.socket))
    make_error(Errc::connection_refused, "it asked to join as a socket that has joined before, or cannot").raise();
  return seat->second;
}

void ServerHandshake::join(const tcp::Join& request) {
  tcp::JoinTarget& seat = seat_for(request);  // Afresh: the endpoint may have ended during the proof.
  seat.last_epochs[request.socket.index] = request.socket.epoch;
  conversation_.send(tcp::Joined{});
  seat.take({request, conversation_.release()});
}

void ServerHandshake::drop_if_silent_since(Clock::time_point time) {
  if (stranger_ && stranger_->asked_at < time)
    on_end(make_error(Errc::timed_out, "the connecting side was silent while others waited for its place"));
}

void ServerHandshake::on_end(const Error& failure) {
  const std::unique_ptr<ServerHandshake> self{this};
  if (!failure) return;
  const bool is_stray = purpose_ == Purpose::unknown || conversation_.is_broken() || failure.code() == Errc::timed_out;
  ++(is_stray ? listener_.connection_counts.strays_dropped : listener_.connection_counts.connections_refused);
  if (purpose_ == Purpose::handshake) reject(conversation_, failure);
  const Config& config = listener_.environment.config;
  const std::string line =
      concat(is_stray ? "dropped" : "refused", " a connection from ", name_, ": ", failure.message());
  // A join is often refused for no worse reason than that its endpoint has just ended.
  if (is_stray || purpose_ == Purpose::join || Clock::now() < listener_.next_warning)
    return log(config, LogLevel::info, line);
  listener_.next_warning = time_after(between_warnings);
  // Trying again cures no wrong version or secret, and no future on this side tells of one.
  const bool is_mistake = failure.code() == Errc::protocol_error || failure.code() == Errc::connection_refused;
  is_mistake ? log(config, LogLevel::warning, line) : log_trouble(config, line);
}

}  // namespace weft::detail
