// Looks the host up, connects, and goes through the handshake.
#include "transports/connect/connector.hpp"

#include <list>

#include "transports/connect/name_lookup.hpp"
#include "transports/connect/transport_negotiator.hpp"
#include "transports/net/sockets.hpp"
#include "transports/tcp/dialer.hpp"
#include "transports/tcp/tcp_lane.hpp"

namespace weft::detail {
namespace {

/// Ports are used again, so the address in old metadata may lead to another worker, or to the peer after a restart.
void check_identity(const ExpectedPeer& expected, const Welcome& welcome) {
  const std::string found = welcome.worker.text();
  if (found == expected.worker_name && welcome.side.context == expected.context) return;
  make_error(Errc::wrong_peer, "the metadata is that of \"", expected.worker_name, "\", ",
             found == expected.worker_name ? "which has restarted since" : concat("but \"", found, "\" listens there"),
             ". Ask the peer for new metadata.")
      .raise();
}

/// One of the first rail's paths, while it joins.
struct JoiningPath {
  JoiningPath(EventLoop& loop, const Address& remote, tcp::JoinRequest asking)
      : channel(loop, start_connect(remote)), request(std::move(asking)) {}
  HandshakeSocket channel;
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
              if (failure && channel_) reject(*channel_, failure);
              then(failure ? Result<Connection>{std::move(failure)} : Result<Connection>{std::move(connection_)});
            }) {}

void Connector::check_can_connect(const HostPort& name) const {
  if (name.port == 0)
    make_error(Errc::invalid_argument, "port 0 is for listening. Use the port that the listener got.").raise();
  if (connection_counts_.connections > environment_.config.max_connections) {
    make_error(Errc::limit_exceeded, "this worker has ", environment_.config.max_connections,
               " connections, which is its WEFT_MAX_CONNECTIONS. Close some, or raise the limit.")
        .raise();
  }
}

Coroutine Connector::run() {
  EventLoop& loop = environment_.loop;
  const Config& config = environment_.config;
  const HostPort name = HostPort::parse(address_);
  check_can_connect(name);
  std::vector<Address> addresses = resolve_at_once(name);
  if (addresses.empty()) {
    const auto look_up = NameLookup::start(name);
    HandshakeSocket answer{loop, look_up->ready_fd()};
    co_await answer.readable();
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
      channel_ = std::move(candidate);
      break;
    } catch (const Exception& failure) {
      if (!first_failure) first_failure = failure.error();
    }
  }
  if (!channel_) first_failure.raise();
  HandshakeSocket& channel = *channel_;
  // A transport's last step and the next message go out back to back, and Nagle's algorithm would delay the second.
  disable_nagle(channel.socket());

  std::optional<SessionKey> session;
  if (!config.secrets.empty()) {
    const auto opening = WireMessage::of(Hello::before_proof());
    channel.send(opening);
    co_await channel.next();
    take_answer<Challenge>(channel);
    Authenticator authenticator{Party::connecting, config.secrets, opening, channel.message()};
    channel.send(authenticator.proof());
    co_await channel.next();
    session = authenticator.check(take_answer<Proof>(channel));
    if (!session)
      make_error(Errc::connection_refused, "the listening side did not prove that it holds the secret").raise();
    channel.enable_signing(Party::connecting, *session);
  }

  channel.send(Hello{Introduction::of(environment_), {}, WireName::of(environment_.worker_name)});
  co_await channel.next();
  const auto welcome = take_answer<Welcome>(channel);
  check_versions(wire_version, welcome.side.version);
  if (expected_) check_identity(*expected_, welcome);

  TransportNegotiator negotiator{environment_, welcome.side, session};
  for (auto request = negotiator.next_request(); request; request = negotiator.next_request()) {
    channel.send(*request);
    while (negotiator.is_in_turn()) {
      co_await channel.next();
      if (const auto reply = negotiator.on_step(channel.message())) channel.send(*reply);
    }
  }
  negotiator.check();

  tcp::LaneSetup tcp{.token = welcome.token,
                     .message_socket = {},
                     .paths = {},
                     .plan = {},
                     .join_registry = {},
                     .key = join_key(session)};
  if (negotiator.needs_tcp_lane()) {
    const Address remote = Address::peer_of(channel.socket());
    tcp.plan = tcp::plan_rails(Address::local_of(channel.socket()), remote, welcome.rails, list_interfaces(),
                               environment_.hints, config, describe_device);
    // The paths are dialled side by side. One that fails or stalls is left to the lane's dialer.
    std::list<JoiningPath> dials;
    for (const tcp::Join& join : tcp::Dialer::first_joins(*tcp.plan, welcome.token)) {
      static_cast<void>(attempt([&] { dials.emplace_back(loop, remote, tcp::JoinRequest{join, tcp.key}); }));
    }
    for (JoiningPath& dial : dials) dial.channel.set_deadline(time_after(config.connect_timeout / 4));
    for (bool is_sent = false; !dials.empty(); is_sent = true) {
      for (auto dial = dials.begin(); dial != dials.end();) {
        HandshakeSocket& path = dial->channel;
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

  channel.send(Done{});
  co_await channel.next();
  take_answer<Ready>(channel);
  connection_ = negotiator.conclude(address_, welcome.worker);
  if (!negotiator.needs_tcp_lane()) co_return;
  tcp.message_socket = channel.release();
  negotiator.add_tcp_lane(connection_, tcp::make_lane(environment_, std::move(tcp)));
  auto* starting = dynamic_cast<StartingLane*>(connection_.lanes.front().get());
  if (starting != nullptr) co_await *starting;
}

}  // namespace weft::detail
