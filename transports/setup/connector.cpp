// Looks the host up, connects, and goes through the handshake.
#include "transports/setup/connector.hpp"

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

template <class Message>
Message take_answer(const Conversation& conversation) {
  if (!conversation.holds<Rejection>()) return conversation.take<Message>();
  const auto rejection = conversation.take<Rejection>();
  const auto code = static_cast<Errc>(rejection.code);
  const bool is_known = code == Errc::unreachable || code == Errc::fallback_forbidden || code == Errc::protocol_error;
  make_error(is_known ? code : Errc::connection_refused, "the peer refused: ", rejection.reason.text()).raise();
}

Result<std::shared_ptr<shm::PeerLink>> knock(const Environment& environment, const Welcome& welcome) {
  if (welcome.door.text().empty()) return Error{Errc::unreachable, welcome.no_door.text()};
  return attempt([&] {
    return shm::PeerLink::knock(welcome.door.text(), environment.config.shm_directory, environment.domain,
                                welcome.token);
  });
}

Result<std::shared_ptr<shm::PeerLink>> complete(std::shared_ptr<shm::PeerLink> link, const Welcome& welcome,
                                                const Reason& their_failure) {
  if (!their_failure.text().empty()) return Error{Errc::unreachable, their_failure.text()};
  return attempt([&] {
    link->complete(welcome.token);
    return link;
  });
}

DeviceDescription describe_device(const std::string& name) { return describe_interface(name); }

}  // namespace

Connector::Connector(const Environment& environment, std::string address,
                     std::function<void(Result<Connection>)> on_end)
    : environment_(environment),
      address_(std::move(address)),
      errand_(environment.loop, run(), environment.config.connect_timeout,
              [this, then = std::move(on_end)](Error failure) {
                then(failure ? Result<Connection>{std::move(failure)} : Result<Connection>{std::move(connection_)});
              }) {}

Routine Connector::run() {
  EventLoop& loop = environment_.loop;
  const Config& config = environment_.config;
  const HostPort name = HostPort::parse(address_);
  if (name.port == 0)
    make_error(Errc::invalid_argument, "port 0 is for listening. Use the port that the listener got.").raise();
  std::vector<Address> addresses = resolve_at_once(name);
  if (addresses.empty()) {
    const auto look_up = LookUp::start(name);
    Conversation bell{loop, look_up->bell()};
    co_await bell.readable();
    addresses = look_up->take();
  }

  std::unique_ptr<Conversation> main;
  Error first_failure;
  for (const Address& address : addresses) {
    try {
      auto candidate = std::make_unique<Conversation>(loop, start_connect(address));
      // An address that swallows packets must leave time for the others.
      if (&address != &addresses.back()) candidate->give_up_at(time_after(config.connect_timeout / 4));
      co_await candidate->connected();
      candidate->never_give_up();
      main = std::move(candidate);
      break;
    } catch (const Exception& failure) {
      if (!first_failure) first_failure = failure.error();
    }
  }
  if (!main) first_failure.raise();

  main->send(Hello{Introduction::of(environment_)});
  co_await main->next();
  const auto welcome = take_answer<Welcome>(*main);
  Negotiation negotiation{environment_, welcome.side};

  Choice choice;
  if (negotiation.may_share_memory()) {
    auto link = knock(environment_, welcome);
    if (link) {
      main->send(ShmStep{});
      co_await main->next();
      const auto theirs = take_answer<ShmStep>(*main);
      negotiation.hear(theirs);
      link = complete(*link, welcome, theirs.failure);
    }
    choice.shm = negotiation.report(link);
  }
  if (negotiation.may_share_gpus()) {
    auto link = knock(environment_, welcome);
    if (link) {
      main->send(GpuStep{});
      co_await main->next();
      link = complete(*link, welcome, take_answer<GpuStep>(*main).failure);
    }
    choice.gpu = negotiation.report_gpu(link);
  }
  if (!negotiation.has_shm() && negotiation.may_use_cards()) {
    main->send(VerbsStep{});
    co_await main->next();
    choice.verbs = negotiation.choose_ports(take_answer<VerbsOffer>(*main));
  }
  negotiation.check();

  tcp::LaneSetup tcp{.token = welcome.token, .message_socket = {}, .paths = {}, .plan = {}, .desk = {}};
  if (!negotiation.has_shm()) {
    const Address remote = Address::peer_of(main->socket());
    tcp.plan = tcp::plan_rails(Address::local_of(main->socket()), remote, welcome.rails, list_interfaces(),
                               environment_.hints, config, describe_device);
    // The paths are dialled side by side. One that fails or stalls is left to the lane's dialer.
    std::list<std::pair<tcp::Join, std::unique_ptr<Conversation>>> dials;
    for (const tcp::Join& join : tcp::Dialer::first_joins(*tcp.plan, welcome.token)) {
      static_cast<void>(
          attempt([&] { dials.emplace_back(join, std::make_unique<Conversation>(loop, start_connect(remote))); }));
    }
    for (auto& dial : dials) dial.second->give_up_at(time_after(config.connect_timeout / 4));
    for (const bool is_sent : {false, true}) {
      for (auto& dial : dials) {
        if (!dial.second) continue;
        Conversation& path = *dial.second;
        try {
          if (is_sent) {
            co_await path.next();
            static_cast<void>(path.take<tcp::Joined>());
            tcp.paths.push_back({dial.first, path.release()});
          } else {
            co_await path.connected();
            path.send(dial.first);
          }
        } catch (const Exception&) {
          dial.second.reset();
        }
      }
    }
  }

  main->send(choice);
  co_await main->next();
  take_answer<Ready>(*main);
  connection_ = negotiation.conclude(address_);
  if (negotiation.has_shm()) co_return;
  tcp.message_socket = main->release();
  verbs::StartingLane* starting = negotiation.add_network(connection_, tcp::make_lane(environment_, std::move(tcp)));
  if (starting != nullptr) co_await *starting;
}

}  // namespace weft::detail
