// Accepting sockets, and the listening side of a handshake.
#include "transports/setup/acceptor.hpp"

#include <cerrno>

#include "engine/log.hpp"
#include "engine/own_sockets.hpp"
#include "transports/tcp/tcp_lane.hpp"

namespace weft::detail {

using namespace std::chrono_literals;

/// One accepted socket, until it is known what it is for.
class Acceptor::Guest : public Link<Guest>, Immovable {
 public:
  Guest(Acceptor& acceptor, Fd socket)
      : acceptor_(acceptor),
        name_(Address::peer_of(socket.get()).text()),
        conversation_(acceptor.environment_.loop, std::move(socket)),
        errand_(acceptor.environment_.loop, run(), acceptor.environment_.config.connect_timeout,
                [this](const Error& failure) { on_end(failure); }) {}

  ~Guest() {
    if (holds_desk_) acceptor_.desk_->erase(tcp_.token);
  }

 private:
  Routine run() {
    co_await conversation_.next();
    if (conversation_.holds<tcp::Join>()) co_return join();
    const Environment& environment = acceptor_.environment_;
    const auto hello = conversation_.take<Hello>();
    speaks_weft_ = true;
    Negotiation negotiation{environment, hello.side};

    std::optional<shm::PeerLink::Door> door;
    conversation_.send(welcome(negotiation, door));
    co_await conversation_.next();
    if (door && negotiation.may_share_memory() && conversation_.holds<ShmStep>()) {
      conversation_.send(negotiation.report(admit(*door)));
      co_await conversation_.next();
    }
    if (door && negotiation.may_share_gpus() && conversation_.holds<GpuStep>()) {
      conversation_.send(negotiation.report_gpu(admit(*door)));
      co_await conversation_.next();
    }
    if (negotiation.may_use_cards() && conversation_.holds<VerbsStep>()) {
      conversation_.send(negotiation.offer_ports());
      co_await conversation_.next();
    }
    negotiation.hear(conversation_.take<Choice>().verbs);
    negotiation.hear(conversation_.take<Choice>().shm);
    negotiation.hear(conversation_.take<Choice>().gpu);
    negotiation.check();

    acceptor_.desk_->erase(tcp_.token);
    holds_desk_ = false;
    Connection connection = negotiation.conclude(name_);
    conversation_.send(Ready{});
    speaks_weft_ = false;  // The socket is the lane's from here on.
    if (!negotiation.has_shm()) {
      tcp_.message_socket = conversation_.release();
      verbs::StartingLane* starting = negotiation.add_network(connection, tcp::make_lane(environment, std::move(tcp_)));
      if (starting != nullptr) co_await *starting;
    }
    // At once: the peer takes itself for connected, so the listener must not be able to go first.
    acceptor_.on_connection_(std::move(connection));
  }

  Result<std::shared_ptr<shm::PeerLink>> admit(shm::PeerLink::Door& door) const {
    return attempt([&] { return door.admit(acceptor_.environment_.domain, tcp_.token); });
  }

  Welcome welcome(const Negotiation& negotiation, std::optional<shm::PeerLink::Door>& door) {
    const Config& config = acceptor_.environment_.config;
    Welcome message{.side = Introduction::of(acceptor_.environment_),
                    .token = random_value<ContextId>(),
                    .door = {},
                    .no_door = {},
                    .rails = {}};
    if (negotiation.may_share_memory() || negotiation.may_share_gpus()) {
      const std::string name = concat("weft-", random_value<std::uint64_t>());
      const Result<void> opened = attempt([&] { door.emplace(name, config.shm_directory); });
      if (opened) message.door = std::string_view{name};
      message.no_door = std::string_view{opened.message()};
    }
    message.rails =
        tcp::offer_rails(acceptor_.bound_, Address::local_of(conversation_.socket()), list_interfaces(), config);
    tcp_.token = message.token;
    tcp_.desk = acceptor_.desk_;
    holds_desk_ = true;
    (*tcp_.desk)[tcp_.token] = [this](tcp::JoinedSocket path) {
      if (path.join.socket.index != 0 && tcp_.paths.size() < tcp::PathRole::max_index)
        tcp_.paths.push_back(std::move(path));
    };
    return message;
  }

  void join() {
    const auto request = conversation_.take<tcp::Join>();
    const auto taker = acceptor_.desk_->find(request.token);
    if (taker == acceptor_.desk_->end() || request.socket.index > tcp::PathRole::max_index) {
      make_error(Errc::connection_refused, "it asked to join an endpoint that does not exist").raise();
    }
    conversation_.send(tcp::Joined{});
    taker->second({request, conversation_.release()});
  }

  void on_end(const Error& failure) {
    if (failure)
      log(acceptor_.environment_.config, LogLevel::info, "dropped a connection from ", name_, ": ", failure.message());
    if (failure && speaks_weft_) {
      const Rejection rejection{static_cast<std::uint64_t>(code_of(failure)), std::string_view{failure.message()}};
      static_cast<void>(attempt([&] { conversation_.send(rejection); }));
    }
    delete this;
  }

  Acceptor& acceptor_;
  std::string name_;
  Conversation conversation_;
  tcp::LaneSetup tcp_;
  bool speaks_weft_ = false;
  bool holds_desk_ = false;
  Errand errand_;
};

Acceptor::Acceptor(const Environment& environment, Fd socket, std::function<void(Connection)> on_connection)
    : environment_(environment),
      socket_(std::move(socket)),
      bound_(Address::local_of(socket_.get())),
      on_connection_(std::move(on_connection)),
      watch_(environment.loop, socket_.get(), Callback::to<&Acceptor::accept_all>(this)) {
  watch_.await_readable();
}

Acceptor::~Acceptor() { guests_.clear_and_dispose(std::default_delete<Guest>{}); }

void Acceptor::accept_all() {
  for (unsigned budget = 64; budget != 0; --budget) {
    Fd socket = accept_own_socket(socket_.get());
    if (!socket && errno == EAGAIN) break;
    if (!socket && (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM)) {
      // The connection stays queued, so waiting for readiness again would spin.
      log(environment_.config, LogLevel::info, "cannot accept on ", bound_.text(), " for now: ", system_message(errno));
      return environment_.loop.set(back_off_, 20ms);
    }
    // Any other error belongs to the one connection.
    if (socket) static_cast<void>(attempt([&] { guests_.push_back(*new Guest{*this, std::move(socket)}); }));
  }
  watch_.await_readable();
}

}  // namespace weft::detail
