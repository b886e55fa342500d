// Turns handshakes into endpoints.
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
  Connect(WorkerCore& worker, std::string_view address, std::optional<ExpectedPeer> expected,
          std::unique_ptr<Authenticator> authenticator = nullptr)
      : Operation(*worker.executor),
        worker_(worker),
        address_(address),
        expected_(std::move(expected)),
        authenticator_(std::move(authenticator)) {}

 private:
  void start() override {
    if (worker_.is_stopping()) return on_worker_stop();
    worker_.stop_listeners.push_back(*this);
    worker_.losses.expect_peer(expectation_);
    const Result<void> begun = attempt([&] {
      log(worker_.config, LogLevel::debug, "connecting to ", address_);
      connector_ = std::make_unique<Connector>(worker_.environment(),
                                               authenticator_ ? *authenticator_ : worker_.context->authenticator,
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
    if (!peer) return give_up(peer.failure());
    worker_.losses.on_dialled();
    finish(std::move(*peer));
  }
  void stop(Errc reason) override { give_up(stopped(reason)); }
  void on_worker_stop() override { give_up(WorkerCore::destroyed()); }
  void give_up(const Error& cause) {
    leave();
    finish_with(error(cause));
  }
  void leave() noexcept {
    unlink();
    worker_.losses.withdraw(expectation_);
    connector_.reset();
  }
  [[nodiscard]] std::string describe() const override { return "connect to " + address_; }

  WorkerCore& worker_;
  std::string address_;
  std::optional<ExpectedPeer> expected_;
  std::unique_ptr<Authenticator> authenticator_;  // In place of the context's.
  std::unique_ptr<Connector> connector_;
  LossReporter::Expectation expectation_;
};

}  // namespace

/// It listens until it is closed or its worker stops. When its last handle goes, the worker keeps it.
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
    worker.losses.add_listener(expectation_);
    log(worker.config, LogLevel::info, "listening on ", address.text());
  }
  void close();
  /// `self` owns this object.
  void on_dropped(std::shared_ptr<ListenerCore> self);
  /// Takes a dropped listener back from its worker, if one listens on that very address and port.
  static std::shared_ptr<ListenerCore> take_dropped(WorkerCore& owner, const Address& wanted);

  WorkerCore& worker;
  const Address address;
  const Address address_for_peers;

 private:
  static constexpr std::size_t most_dropped = 16;
  void on_peer(Endpoint endpoint);
  void fail_accepts();
  void on_worker_stop() override { close(); }

  std::unique_ptr<Acceptor> acceptor_;
  List<Accept> accepts_;
  List<Peer, Unaccepted> unaccepted_;
  LossReporter::Expectation expectation_;
  bool is_dropped_ = false;
};

class ListenerCore::Accept final : public Operation<Endpoint>, public Link<Accept> {
 public:
  explicit Accept(ListenerCore& listener)
      : Operation(*listener.worker.executor), listener_(listener), address_(listener.address) {}

  void give_up(const Error& cause) {
    unlink();
    // An accept that never waited may have outlived its listener.
    if (expectation.is_linked()) listener_.worker.losses.withdraw(expectation);
    finish_with(error(cause));
  }

  LossReporter::Expectation expectation;

 private:
  void start() override {
    if (!listener_.acceptor_ || listener_.is_dropped_)
      return give_up(make_error(Errc::closed, "the listener was closed"));
    listener_.worker.has_accepted = true;
    if (Peer* peer = pop_front(listener_.unaccepted_)) return finish(peer->handle());
    listener_.accepts_.push_back(*this);
    listener_.worker.losses.expect_peer(expectation);
  }
  void stop(Errc reason) override { give_up(stopped(reason)); }
  [[nodiscard]] std::string describe() const override { return "accept on " + address_.text(); }

  ListenerCore& listener_;
  Address address_;
};

void ListenerCore::on_peer(Endpoint endpoint) {
  Peer& peer = *Peer::of(endpoint);
  peer.keep_open();
  if (Accept* accept = pop_front(accepts_)) {
    worker.losses.withdraw(accept->expectation);
    return accept->finish(std::move(endpoint));
  }
  unaccepted_.push_back(peer);
}

void ListenerCore::fail_accepts() {
  while (!accepts_.empty()) accepts_.front().give_up(make_error(Errc::closed, "the listener was closed"));
}

void ListenerCore::close() {
  unlink();
  acceptor_.reset();
  worker.losses.withdraw(expectation_);
  while (Peer* peer = pop_front(unaccepted_)) {
    if (!worker.is_stopping()) peer->stop_keeping_open();
  }
  fail_accepts();
}

void ListenerCore::on_dropped(std::shared_ptr<ListenerCore> self) {
  if (!acceptor_) return;
  is_dropped_ = true;
  fail_accepts();
  auto& dropped = worker.dropped_listeners;
  dropped.push_back(std::move(self));
  if (dropped.size() <= most_dropped) return;
  log(worker.config, LogLevel::warning, "no longer listening on ", dropped.front()->address.text(),
      ": a worker keeps only ", most_dropped, " listeners that have no handle. Keep them, or close them.");
  dropped.front()->unaccepted_.clear();  // Its peers stay connected.
  dropped.front()->close();
  dropped.erase(dropped.begin());
}

std::shared_ptr<ListenerCore> ListenerCore::take_dropped(WorkerCore& owner, const Address& wanted) {
  if (owner.is_stopping()) return nullptr;
  auto& dropped = owner.dropped_listeners;
  for (auto at = dropped.begin(); at != dropped.end(); ++at) {
    if (wanted.text() != (*at)->address.text()) continue;
    std::shared_ptr<ListenerCore> found = std::move(*at);
    dropped.erase(at);
    found->is_dropped_ = false;
    return found;
  }
  return nullptr;
}

}  // namespace detail

Future<Endpoint> Worker::connect(std::string_view address) const {
  if (!core_) return Future<Endpoint>{detail::worker_moved_from()};
  return detail::launch<detail::Connect>(*core_->executor, *core_, address, std::nullopt);
}

Future<Endpoint> Worker::connect(std::string_view address, std::string_view secret) const {
  using namespace detail;
  if (!core_) return Future<Endpoint>{worker_moved_from()};
  auto authenticator = attempt([&] { return std::make_unique<Authenticator>(core_->config, secret); });
  if (!authenticator) return Future<Endpoint>{authenticator.failure()};
  return launch<Connect>(*core_->executor, *core_, address, std::nullopt, std::move(*authenticator));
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
  if (!worker.config.shm_directory.empty()) local::remove_stale_sockets(worker.config.shm_directory);
  std::shared_ptr<ListenerCore> core;
  Fd socket;
  worker.call([&] {
    core = ListenerCore::take_dropped(worker, wanted);
    if (!core) socket = listen_tcp(wanted);  // The thread that opens a socket decides if a fork keeps it.
  });
  if (!core) {
    core = std::make_shared<ListenerCore>(worker, Address::local_of(socket.get()));
    worker.call([&] { core->open(std::move(socket)); });
  }
  Listener listener;
  Internals::core(listener).reset(core.get(), [owner = core_, core](ListenerCore* /*dropped*/) {
    when_safe([owner, core] {
      owner->call([&] { core->on_dropped(core); });
      // An accept that another thread posted may still be on its way.
      run_after_earlier_posts(*owner->executor, [core] {});
    });
  });
  return listener;
}

void Listener::close() const {
  if (core_) core_->worker.call([this] { core_->close(); });
}

Future<Endpoint> Listener::accept() const {
  if (!core_) return Future<Endpoint>{detail::make_error(Errc::invalid_argument, "accept: the listener is empty")};
  return detail::launch<detail::ListenerCore::Accept>(*core_->worker.executor, *core_);
}

std::string Listener::address() const { return core_ ? core_->address_for_peers.text() : ""; }
std::uint16_t Listener::port() const { return core_ ? core_->address.port : 0; }

}  // namespace weft
