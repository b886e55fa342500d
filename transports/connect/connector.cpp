// Looks the host up, connects, and goes through the handshake.
#include "transports/connect/connector.hpp"

#include <fcntl.h>

#include <future>

#include "transports/connect/transport_negotiator.hpp"
#include "transports/net/sockets.hpp"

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

/// Looks a name up on a thread of its own, and then rings `ready`. That may take minutes, so nothing joins the thread.
std::future<Result<std::vector<Address>>> start_look_up(const HostPort& name, int ready) {
  const auto bell = std::make_shared<Fd>(::fcntl(ready, F_DUPFD_CLOEXEC, 0));
  if (!*bell) throw_system_error("wait for a name look-up");
  const auto answer = std::make_shared<std::promise<Result<std::vector<Address>>>>();
  auto found = answer->get_future();
  start_thread("weft-resolve", [=] {
    answer->set_value(attempt([&] { return resolve(name); }));
    ring_event_fd(bell->get());
  }).detach();
  return found;
}

}  // namespace

Connector::Connector(const Environment& environment, const Authenticator& authenticator,
                     ConnectionCounts& connection_counts, std::string address, std::optional<ExpectedPeer> expected,
                     std::function<void(Result<Connection>)> on_end)
    : environment_(environment),
      authenticator_(authenticator),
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
    HandshakeSocket ready{loop, make_event_fd()};
    auto found = start_look_up(name, ready.socket());
    co_await ready.readable();
    addresses = found.get().value();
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

  Authenticator::Request asking = authenticator_.open();
  Clock::time_point asked_at = Clock::now();
  channel.send(asking.opening);
  co_await channel.next();
  Clock::duration round_trip = Clock::now() - asked_at;
  Authenticator::Agreement agreement = authenticator_.follow(std::move(asking), take_answer<Terms>(channel));
  co_await channel.secure(std::move(agreement.session));

  Hello hello{Introduction::of(environment_), environment_.worker_name};
  if (agreement.is_in_this_namespace) {
    hello.from = Address::local_of(channel.socket());
    hello.to = Address::peer_of(channel.socket());
  }
  asked_at = Clock::now();
  channel.send(hello);
  co_await channel.next();
  round_trip = std::min(round_trip, Clock::now() - asked_at);
  const auto welcome = take_answer<Welcome>(channel);
  if (expected_) check_identity(*expected_, welcome);

  TransportNegotiator negotiator{environment_, welcome.side, channel.session(),
                                 agreement.is_in_this_namespace && welcome.is_direct != 0};
  for (auto request = negotiator.next_request(); request; request = negotiator.next_request()) {
    channel.send(*request);
    while (negotiator.is_in_turn()) {
      co_await channel.next();
      if (const auto reply = negotiator.on_step(channel.message())) channel.send(*reply);
    }
  }
  negotiator.check();

  tcp::LaneSetup tcp{.token = welcome.token,
                     .round_trip_ns = static_cast<std::uint64_t>(round_trip / std::chrono::nanoseconds{1})};
  if (negotiator.needs_tcp_lane()) {
    tcp.dialer =
        std::make_unique<tcp::Dialer>(environment_, welcome.token, join_key(channel.session()),
                                      tcp::plan_rails(channel.socket(), welcome.rails, environment_.hints, config));
    tcp.paths = co_await tcp.dialer->dial_first_rail();
  }

  channel.send(Done{tcp.round_trip_ns});
  co_await channel.next();
  take_answer<Ready>(channel);
  connection_ = negotiator.conclude(address_, welcome.worker, agreement.terms.proof);
  if (!negotiator.needs_tcp_lane()) co_return;
  negotiator.add_tcp_lane(connection_, std::move(tcp), channel.release());
  auto* starting = dynamic_cast<StartingLane*>(connection_.lanes.front().get());
  if (starting != nullptr) co_await *starting;
}

}  // namespace weft::detail
