// Turns handshakes into endpoints.
#include <deque>

#include "actors/worker/peer.hpp"
#include "actors/worker/worker_core.hpp"
#include "engine/observe/log.hpp"
#include "transports/connect/acceptor.hpp"
#include "transports/connect/connector.hpp"
#include "transports/local/unix_socket.hpp"
#include "transports/net/address.hpp"
#include "transports/net/sockets.hpp"

namespace weft {
namespace detail {
namespace {

class Connect final : public Operation<Endpoint>, WorkerCore::StopListener {
 public:
  Connect(WorkerCore& worker, std::string_view address, std::optional<ExpectedPeer> expected)
      : Operation(*worker.executor), worker_(worker), address_(address), expected_(std::move(expected)) {}

 private:
  void start() override {
    if (worker_.is_stopping()) return on_worker_stop();
    worker_.stop_listeners.push_back(*this);
    const Result<void> begun = attempt([&] {
      log(worker_.config, LogLevel::debug, "connecting to ", address_);
      connector_ = std::make_unique<Connector>(worker_.environment(), worker_.context->authenticator,
                                               worker_.connection_counts, address_, expected_,
                                               [this](Result<Connection> outcome) { on_end(std::move(outcome)); });
    });
    if (!begun) give_up(begun.failure());
  }
  void on_end(Result<Connection> connection) {
    if (!connection) {
      log_trouble(worker_.config, describe(), ": ", connection.message());
      return give_up(connection.failure());
    }
    leave();
    Result<Endpoint> peer = attempt([&] { return worker_.add_peer(std::move(*connection)); });
    peer ? finish(std::move(*peer)) : give_up(peer.failure());
  }
  void stop(Errc reason) override { give_up(stopped(reason)); }
  void on_worker_stop() override { give_up(WorkerCore::destroyed()); }
  void give_up(const Error& cause) {
    leave();
    finish_with(error(cause));
  }
  void leave() noexcept {
    unlink();
    connector_.reset();
  }
  [[nodiscard]] std::string describe() const override { return "connect to " + address_; }

  WorkerCore& worker_;
  std::string address_;
  std::optional<ExpectedPeer> expected_;
  std::unique_ptr<Connector> connector_;
};

}  // namespace

class ListenerCore final : WorkerCore::StopListener, Immovable {
 public:
  class Accept;

  ListenerCore(WorkerCore& owner, const Address& bound)
      : worker(owner), address(bound), address_for_peers(reachable_address(bound, owner.config.net_devices)) {}

  void open(Fd socket) {
    if (worker.is_stopping()) make_error(Errc::closed, "listen: ", WorkerCore::destroyed().message()).raise();
    acceptor_ = std::make_unique<Acceptor>(
        worker.environment(), worker.context->authenticator, worker.connection_counts, std::move(socket),
        [this](Connection connection) { on_peer(worker.add_peer(std::move(connection))); });
    worker.stop_listeners.push_back(*this);
    log(worker.config, LogLevel::info, "listening on ", address.text());
  }
  void on_worker_stop() override;

  WorkerCore& worker;
  const Address address;
  const Address address_for_peers;

 private:
  /// A service that never accepts must not collect the endpoints of all the clients that it has ever had.
  static constexpr std::size_t most_ended_kept = 1024;
  void on_peer(Endpoint endpoint);

  std::unique_ptr<Acceptor> acceptor_;
  List<Accept> accepts_;
  std::deque<Endpoint> unaccepted_;
  std::size_t prune_at_ = 2 * most_ended_kept;
};

class ListenerCore::Accept final : public Operation<Endpoint>, public Link<Accept> {
 public:
  explicit Accept(ListenerCore& listener)
      : Operation(*listener.worker.executor), listener_(listener), address_(listener.address) {}

  void give_up(const Error& cause) {
    unlink();
    finish_with(error(cause));
  }

 private:
  void start() override {
    if (!listener_.acceptor_) return give_up(make_error(Errc::closed, "the listener was closed"));
    if (listener_.unaccepted_.empty()) return listener_.accepts_.push_back(*this);
    Endpoint endpoint = std::move(listener_.unaccepted_.front());
    listener_.unaccepted_.pop_front();
    finish(std::move(endpoint));
  }
  void stop(Errc reason) override { give_up(stopped(reason)); }
  [[nodiscard]] std::string describe() const override { return "accept on " + address_.text(); }

  ListenerCore& listener_;
  Address address_;
};

void ListenerCore::on_peer(Endpoint endpoint) {
  if (Accept* accept = pop_front(accepts_)) return accept->finish(std::move(endpoint));
  unaccepted_.push_back(std::move(endpoint));
  if (unaccepted_.size() < prune_at_) return;
  const auto has_ended = [](const Endpoint& waiting) { return Peer::of(waiting)->has_ended(); };
  const auto recent = unaccepted_.end() - most_ended_kept;
  unaccepted_.erase(std::remove_if(unaccepted_.begin(), recent, has_ended), recent);
  prune_at_ = 2 * unaccepted_.size();
}

void ListenerCore::on_worker_stop() {
  if (!acceptor_) return;
  unlink();
  acceptor_.reset();
  unaccepted_.clear();
  while (!accepts_.empty()) accepts_.front().give_up(make_error(Errc::closed, "the listener was closed"));
}

}  // namespace detail

Future<Endpoint> Worker::connect(std::string_view address) const {
  if (!core_) return Future<Endpoint>{detail::worker_moved_from()};
  return detail::launch<detail::Connect>(*core_->executor, *core_, address, std::nullopt);
}

Future<Endpoint> Worker::connect(const Metadata& metadata) const {
  if (!core_) return Future<Endpoint>{detail::worker_moved_from()};
  return detail::launch<detail::Connect>(*core_->executor, *core_, metadata.address,
                                         detail::ExpectedPeer{metadata.name, detail::Internals::context(metadata)});
}

std::vector<std::byte> Worker::metadata(const Listener& listener, const NamedKeys& keys, ConstBuffer data) const {
  const detail::WorkerCore& worker = checked(core_);
  if (const auto& own = detail::Internals::core(listener); !own || &own->worker != &worker)
    detail::make_error(Errc::invalid_argument, "metadata: the listener is empty, or is another worker's").raise();
  return metadata(listener.address(), keys, data);
}

Listener Worker::listen(std::string_view address) const {
  using namespace detail;
  WorkerCore& worker = checked(core_);
  const Address wanted = resolve_for_listening(HostPort::parse(address));
  Fd socket;
  worker.call([&] { socket = listen_tcp(wanted); });  // The thread that opens a socket decides if a fork keeps it.
  if (!worker.config.shm_directory.empty()) local::remove_stale_sockets(worker.config.shm_directory);
  auto core = std::make_unique<ListenerCore>(worker, Address::local_of(socket.get()));
  worker.call([&] { core->open(std::move(socket)); });
  Listener listener;
  Internals::core(listener).reset(core.release(), [owner = core_](ListenerCore* dropped) {
    when_safe([owner, dropped] {
      owner->call([&] { dropped->on_worker_stop(); });
      // An accept that another thread posted may still be on its way.
      run_after_earlier_posts(*owner->executor, [gone = std::unique_ptr<ListenerCore>{dropped}] {});
    });
  });
  return listener;
}

Future<Endpoint> Listener::accept() const {
  if (!core_) return Future<Endpoint>{detail::make_error(Errc::invalid_argument, "accept: the listener is empty")};
  return detail::launch<detail::ListenerCore::Accept>(*core_->worker.executor, *core_);
}

std::string Listener::address() const { return core_ ? core_->address_for_peers.text() : ""; }
std::uint16_t Listener::port() const { return core_ ? core_->address.port : 0; }

}  // namespace weft
