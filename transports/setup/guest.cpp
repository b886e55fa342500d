// The listening side of a handshake, and of a join.
#include "transports/setup/guest.hpp"

#include "engine/observe/log.hpp"
#include "transports/net/sockets.hpp"

namespace weft::detail {
namespace {
/// A fleet that keeps trying with the wrong secret must not fill the log.
constexpr std::chrono::seconds between_warnings{1};
}  // namespace

Guest::Guest(Reception& reception, Fd socket)
    : reception_(reception),
      name_(Address::peer_of(socket.get()).text()),
      conversation_(reception.environment.loop, std::move(socket)),
      stranger_(std::in_place, reception.strangers, Clock::now() - time_queued(conversation_.socket())),
      task_(reception.environment.loop, run(), reception.environment.config.connect_timeout,
            [this](const Error& failure) { on_end(failure); }) {}

Guest::~Guest() {
  if (holds_seat_) reception_.join_registry->erase(tcp_.token);
}

Coroutine Guest::run() {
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

  const Environment& environment = reception_.environment;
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
  std::optional<Reservation> reservation{std::in_place, reception_.admissions};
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
  reservation.reset();
  reception_.on_connection(std::move(connection));
}

std::vector<Digest> Guest::keys_to_prove() {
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
  const std::vector<Digest>& secrets = reception_.environment.config.secrets;
  if (!terms_for(hello).has(Feature::secret) && !secrets.empty()) {
    make_error(Errc::connection_refused,
               "the listening side has a secret, and the connecting side has none, or is a release that knows of "
               "none. Give both the same WEFT_SECRET or WEFT_SECRET_FILE.")
        .raise();
  }
  return secrets;
}

SessionKey Guest::check_proof(Authenticator& authenticator) {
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

Terms Guest::terms_for(const Hello& hello) const {
  return agree(hello.side.versions, hello.features, {}, features_of(reception_.environment.config));
}

void Guest::check_room() const {
  const unsigned limit = reception_.environment.config.max_connections;
  if (reception_.admissions.connections < limit) return;
  make_error(Errc::limit_exceeded, "the listening worker has ", limit,
             " connections, which is its WEFT_MAX_CONNECTIONS. Try again later, or raise the limit there.")
      .raise();
}

Welcome Guest::welcome(const Negotiation& negotiation, const std::optional<SessionKey>& session) {
  const Config& config = reception_.environment.config;
  Welcome message{
      .side = Introduction::of(reception_.environment),
      .token = random_value<ContextId>(),
      .door = {},
      .no_door = {},
      .rails = tcp::offer_rails(reception_.bound, Address::local_of(conversation_.socket()), list_interfaces(), config),
      .features = features_of(config),
      .worker = WireName::of(reception_.environment.worker_name)};
  if (negotiation.may_share_memory() || negotiation.may_share_gpus())
    message.door = std::string_view{concat("weft-", random_value<std::uint64_t>())};
  const Passes passes{message, session};
  door_token_ = passes.door_token;
  if (!passes.door.empty()) {
    const Result<void> opened = attempt([&] { door_.emplace(passes.door, config.shm_directory); });
    if (!opened) message.door = {};
    message.no_door = std::string_view{opened.message()};
  }

  tcp_.token = message.token;
  tcp_.join_registry = reception_.join_registry;
  holds_seat_ = true;
  tcp::JoinTarget& seat = (*tcp_.join_registry)[tcp_.token];
  seat.key = passes.join_key;
  seat.take = [this](tcp::JoinedSocket path) {
    if (path.join.socket.index != 0 && tcp_.paths.size() < tcp::PathRole::max_index)
      tcp_.paths.push_back(std::move(path));
  };
  return message;
}

Result<std::shared_ptr<shm::PeerLink>> Guest::admit() {
  return attempt([&] { return door_->admit(reception_.environment.domain, door_token_); });
}

tcp::JoinTarget& Guest::seat_for(const tcp::Join& request) const {
  const auto seat = reception_.join_registry->find(request.token);
  if (seat == reception_.join_registry->end())
    make_error(Errc::connection_refused, "it asked to join an endpoint that does not exist").raise();
  if (!seat->second.is_fresh(request.socket))
    make_error(Errc::connection_refused, "it asked to join as a socket that has joined before, or cannot").raise();
  return seat->second;
}

void Guest::join(const tcp::Join& request) {
  tcp::JoinTarget& seat = seat_for(request);  // Afresh: the endpoint may have ended during the proof.
  seat.last_epochs[request.socket.index] = request.socket.epoch;
  conversation_.send(tcp::Joined{});
  seat.take({request, conversation_.release()});
}

void Guest::drop_if_silent_since(Clock::time_point time) {
  if (stranger_ && stranger_->asked_at < time)
    on_end(make_error(Errc::timed_out, "the connecting side was silent while others waited for its place"));
}

void Guest::on_end(const Error& failure) {
  const std::unique_ptr<Guest> self{this};
  if (!failure) return;
  const bool is_stray = purpose_ == Purpose::unknown || conversation_.is_broken() || failure.code() == Errc::timed_out;
  ++(is_stray ? reception_.admissions.strays_dropped : reception_.admissions.connections_refused);
  if (purpose_ == Purpose::handshake) reject(conversation_, failure);
  const Config& config = reception_.environment.config;
  const std::string line =
      concat(is_stray ? "dropped" : "refused", " a connection from ", name_, ": ", failure.message());
  // A join is often refused for no worse reason than that its endpoint has just ended.
  if (is_stray || purpose_ == Purpose::join || Clock::now() < reception_.next_warning)
    return log(config, LogLevel::info, line);
  reception_.next_warning = time_after(between_warnings);
  // Trying again cures no wrong version or secret, and no future on this side tells of one.
  const bool is_mistake = failure.code() == Errc::protocol_error || failure.code() == Errc::connection_refused;
  is_mistake ? log(config, LogLevel::warning, line) : log_trouble(config, line);
}

}  // namespace weft::detail
