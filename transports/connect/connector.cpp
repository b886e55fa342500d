// Looks the host up, connects, and goes through the handshake.
#include "transports/connect/connector.hpp"

#include <fcntl.h>

#include <list>

#include "transports/net/sockets.hpp"
#include "transports/tcp/dialer.hpp"
#include "transports/tcp/tcp_lane.hpp"

namespace weft::detail {
namespace {

/// A name look-up on a thread of its own, which nothing has to wait for: the name service may take minutes.
class LookUp {
 public:
  static std::shared_ptr<LookUp> start(const HostPort& name) {
    auto look_up = std::make_shared<LookUp>();
    start_thread("weft-resolve", [look_up, name] {
      Result<std::vector<Address>> found = attempt([&] { return resolve(name); });
      const std::scoped_lock lock{look_up->mutex_};
      look_up->found_ = std::move(found);
      ring_event_fd(look_up->bell_.get());
    }).detach();
    return look_up;
  }

  /// Readable once the answer is there.
  [[nodiscard]] Fd bell() const {
    Fd copy{::fcntl(bell_.get(), F_DUPFD_CLOEXEC, 0)};
    if (!copy) throw_system_error("wait for a name look-up");
    return copy;
  }
  std::vector<Address> take() {
    const std::scoped_lock lock{mutex_};
    return std::move(found_).value();
  }

 private:
  Fd bell_ = make_event_fd();
  std::mutex mutex_;
  Result<std::vector<Address>> found_{std::vector<Address>{}};
};

Result<std::shared_ptr<shm::RingLink>> connect_locally(const Environment& environment, const Welcome& welcome,
                                                       const JoinKeys& keys) {
  if (keys.link.socket_name.empty()) return Error{Errc::unreachable, welcome.no_door.text()};
  // The name becomes part of a path, and must not lead to another program's socket.
  if (!keys.link.socket_name.starts_with("weft-") || keys.link.socket_name.find('/') != std::string::npos)
    return Error{Errc::unreachable, "the peer named no Unix socket"};
  return attempt(
      [&] { return std::make_shared<shm::RingLink>(local::PeerLink::connect(keys.link, environment.domain)); });
}

Result<std::shared_ptr<shm::RingLink>> complete(std::shared_ptr<shm::RingLink> link, const JoinKeys& keys,
                                                const Reason& their_failure) {
  if (!their_failure.text().empty()) return Error{Errc::unreachable, their_failure.text()};
  return attempt([&] {
    link->complete(keys.link);
    return link;
  });
}

/// Throws unless the listening side has answered the opening with a challenge.
Authenticator take_challenge(const HandshakeSocket& conversation, const Config& config, const WireMessage& opening) {
  if (conversation.message().holds<Welcome>()) {
    make_error(Errc::connection_refused,
               "the connecting side has a secret, and the listening side has none, or is a release that knows of "
               "none. Give both the same WEFT_SECRET or WEFT_SECRET_FILE.")
        .raise();
  }
  take_answer<Challenge>(conversation);
  return {Party::connecting, config.secrets, opening, conversation.message()};
}

/// Ports are used again, so the address in old metadata may lead to a stranger, or to the peer's next life.
void check_identity(const ExpectedPeer& expected, const Welcome& welcome) {
  const std::string found = welcome.worker.text();
  if (found == expected.worker_name && welcome.side.context == expected.context) return;
  make_error(Errc::wrong_peer, "the metadata is that of \"", expected.worker_name, "\", ",
             found == expected.worker_name ? "which has restarted since" : concat("but \"", found, "\" listens there"),
             ". Ask the peer for new metadata.")
      .raise();
}

/// One of the first rail's paths, while it joins.
struct FirstDial {
  FirstDial(EventLoop& loop, const Address& remote, tcp::JoinRequest asking)
      : conversation(loop, start_connect(remote)), request(std::move(asking)) {}
  HandshakeSocket conversation;
  tcp::JoinRequest request;
};

DeviceDescription describe_device(const std::string& name) { return describe_interface(name); }

}  // namespace

Connector::Connector(const Environment& environment, ConnectionCounts& connection_counts, std::string address,
                     std::optional<ExpectedPeer> expected, std::function<void(Result<Connection>)> on_end)
    : environment_(environment),
      connection_counts_(connection_counts),
      address_(std::move(address)),
      expected_(std::move(expected)),
      task_(environment.loop, run(), environment.config.connect_timeout,
            [this, then = std::move(on_end)](Error failure) {
              if (failure && conversation_) reject(*conversation_, failure);
              then(failure ? Result<Connection>{std::move(failure)} : Result<Connection>{std::move(connection_)});
            }) {}

Coroutine Connector::run() {
  EventLoop& loop = environment_.loop;
  const Config& config = environment_.config;
  const HostPort name = HostPort::parse(address_);
  if (name.port == 0)
    make_error(Errc::invalid_argument, "port 0 is for listening. Use the port that the listener got.").raise();
  if (connection_counts_.connections > config.max_connections) {
    make_error(Errc::limit_exceeded, "this worker has ", config.max_connections,
               " connections, which is its WEFT_MAX_CONNECTIONS. Close some, or raise the limit.")
        .raise();
  }
  std::vector<Address> addresses = resolve_at_once(name);
  if (addresses.empty()) {
    const auto look_up = LookUp::start(name);
    HandshakeSocket bell{loop, look_up->bell()};
    co_await bell.readable();
    addresses = look_up->take();
  }

  Error first_failure;
  for (const Address& address : addresses) {
    try {
      auto candidate = std::make_unique<HandshakeSocket>(loop, start_connect(address));
      // An address that swallows packets must leave time for the others.
      if (&address != &addresses.back()) candidate->set_deadline(time_after(config.connect_timeout / 4));
      co_await candidate->connected();
      candidate->clear_deadline();
      conversation_ = std::move(candidate);
      break;
    } catch (const Exception& failure) {
      if (!first_failure) first_failure = failure.error();
    }
  }
  if (!conversation_) first_failure.raise();
  HandshakeSocket& conversation = *conversation_;

  std::optional<SessionKey> session;
  if (!config.secrets.empty()) {
    const auto opening = WireMessage::of(Hello{{}, features_of(config), random_value<Nonce>()});
    conversation.send(opening);
    co_await conversation.next();
    Authenticator authenticator = take_challenge(conversation, config, opening);
    conversation.send(authenticator.proof());
    co_await conversation.next();
    session = authenticator.check(take_answer<Proof>(conversation));
    if (!session)
      make_error(Errc::connection_refused, "the listening side did not prove that it holds the secret").raise();
    conversation.enable_signing(Party::connecting, *session);
  }

  conversation.send(
      Hello{Introduction::of(environment_), features_of(config), {}, WireName::of(environment_.worker_name)});
  co_await conversation.next();
  const auto welcome = take_answer<Welcome>(conversation);
  const JoinKeys keys{welcome, session, config};
  Negotiation negotiation{environment_, welcome.side,
                          agree({}, features_of(config), welcome.side.versions, welcome.features)};
  if (expected_) check_identity(*expected_, welcome);

  Choice choice;
  if (negotiation.may_share_memory()) {
    auto link = connect_locally(environment_, welcome, keys);
    if (link) {
      conversation.send(ShmStep{});
      co_await conversation.next();
      const auto theirs = take_answer<ShmStep>(conversation);
      negotiation.hear(theirs);
      link = complete(*link, keys, theirs.failure);
    }
    choice.shm = negotiation.report(link);
  }
  if (negotiation.may_share_gpus()) {
    auto link = connect_locally(environment_, welcome, keys);
    if (link) {
      conversation.send(GpuStep{});
      co_await conversation.next();
      link = complete(*link, keys, take_answer<GpuStep>(conversation).failure);
    }
    choice.gpu = negotiation.report_gpu(link);
  }
  if (!negotiation.has_shm() && negotiation.may_use_cards()) {
    conversation.send(VerbsStep{});
    co_await conversation.next();
    choice.verbs = negotiation.choose_ports(take_answer<VerbsOffer>(conversation));
  }
  negotiation.check();

  tcp::LaneSetup tcp{
      .token = welcome.token, .message_socket = {}, .paths = {}, .plan = {}, .join_registry = {}, .key = keys.join_key};
  if (!negotiation.has_shm()) {
    const Address remote = Address::peer_of(conversation.socket());
    tcp.plan = tcp::plan_rails(Address::local_of(conversation.socket()), remote, welcome.rails, list_interfaces(),
                               environment_.hints, config, describe_device);
    // The paths are dialled side by side. One that fails or stalls is left to the lane's dialer.
    std::list<FirstDial> dials;
    for (const tcp::Join& join : tcp::Dialer::first_joins(*tcp.plan, welcome.token)) {
      static_cast<void>(attempt([&] { dials.emplace_back(loop, remote, tcp::JoinRequest{join, keys.join_key}); }));
    }
    for (FirstDial& dial : dials) dial.conversation.set_deadline(time_after(config.connect_timeout / 4));
    for (bool is_sent = false; !dials.empty(); is_sent = true) {
      for (auto dial = dials.begin(); dial != dials.end();) {
        HandshakeSocket& path = dial->conversation;
        bool is_over = false;
        try {
          if (is_sent) {
            co_await path.next();
            is_over = dial->request.on_message(path);
            if (is_over) tcp.paths.push_back({dial->request.join(), path.release()});
          } else {
            co_await path.connected();
            dial->request.start(path);
          }
        } catch (const Exception&) {
          is_over = true;
        }
        dial = is_over ? dials.erase(dial) : std::next(dial);
      }
    }
  }

  conversation.send(choice);
  co_await conversation.next();
  take_answer<Ready>(conversation);
  connection_ = negotiation.conclude(address_, welcome.worker);
  if (negotiation.has_shm()) co_return;
  tcp.message_socket = conversation.release();
  verbs::StartingLane* starting = negotiation.add_network(connection_, tcp::make_lane(environment_, std::move(tcp)));
  if (starting != nullptr) co_await *starting;
}

}  // namespace weft::detail
