// Fuzzes the handshake of a real worker over loopback, as its listening side and as its connecting side. The first byte
// picks the side and the settings. The rest is steps of the mock at the other end.
#include <sys/socket.h>

#include <list>

#include "fuzz/target.hpp"
#include "support/made_up_connection.hpp"
#include "transports/connect/handshake.hpp"
#include "transports/local/link_negotiation.hpp"
#include "transports/net/sockets.hpp"
#include "transports/shm/link.hpp"
#include "transports/tcp/join.hpp"

namespace weft::fuzz {
namespace {

using namespace detail;

/// Bits of the first byte.
enum Choices : std::uint8_t { worker_connects = 1, allows_shm = 2, has_secret = 4, mock_proves = 8 };
/// The first byte of a step. That of a message is followed by its type, and its body.
enum class Step : std::uint8_t { message, bytes, unix_socket, new_socket, knock, count };

const Context& context_for(unsigned choices) {
  const auto make = [](const char* transports, Settings extra = {}) {
    return Context{extra.set("transports", transports).set("log", "off")};
  };
  static const Settings secret{{"secret", "a secret for the fuzzer"}};
  static const std::array contexts{make("tcp"), make("shm,tcp"), make("tcp", secret), make("shm,tcp", secret)};
  return contexts[(choices & (allows_shm | has_secret)) / allows_shm];
}

const Context& mock_context() {
  static const Context context{{{"transports", "shm,tcp"}}};
  return context;
}

class Exchange final : TlsSession::Wire {
 public:
  explicit Exchange(unsigned choices) : choices_(choices) {
    if (has(worker_connects)) {
      own_listener_ = listen_tcp(resolve_at_once(HostPort::parse("127.0.0.1:0")).front());
      outcome_ = worker_.connect(Address::local_of(own_listener_.get()).text());
    } else {
      listener_ = worker_.listen("127.0.0.1:0");
      outcome_ = listener_.accept();
      dial();
    }
    settle();
    if (has(mock_proves) && !sockets_.empty()) prove();
  }

  void take(Bytes step) {
    Step kind{};
    if (!take_front(step, kind) || sockets_.empty()) return;
    switch (static_cast<Step>(static_cast<unsigned>(kind) % static_cast<unsigned>(Step::count))) {
      case Step::message:
        if (std::uint8_t type = 0; take_front(step, type)) send(with_own_names({type, step}));
        break;
      case Step::bytes:
        static_cast<void>(push(step));
        break;
      case Step::unix_socket:
        static_cast<void>(attempt([&] { use_unix_socket(); }));
        break;
      case Step::new_socket:
        if (!has(worker_connects) && sockets_.size() < 4) dial();
        break;
      default:
        if (!has(worker_connects) && sockets_.size() < 4 && keys_) knock();
    }
    settle();
  }

  void finish() {
    const bool has_connected = outcome_.ready() && outcome_.result();
    require(!has_connected || keys_, "only a peer that proves itself connects");
    own_listener_ = {};
    links_.clear();
    sockets_.clear();
    if (has(worker_connects) && outcome_.valid())
      require(outcome_.wait_for(std::chrono::seconds{60}), "connecting ends when the peer hangs up");
  }

 private:
  [[nodiscard]] bool has(Choices choice) const { return (choices_ & choice) != 0; }

  /// A reset leaves no port in TIME_WAIT.
  static void keep(std::list<Fd>& list, Fd socket) {
    const linger at_once{1, 0};
    ::setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    disable_nagle(socket.get());
    list.push_back(std::move(socket));
  }

  void dial() {
    keep(sockets_, start_connect(resolve_at_once(HostPort::parse(listener_.address())).front()));
    session_.reset();
    incoming_ = {};
  }

  std::size_t pull(std::span<std::byte> room) noexcept override {
    return static_cast<std::size_t>(std::max<ssize_t>(::recv(sockets_.back().get(), room.data(), room.size(), 0), 0));
  }
  bool push(Bytes bytes) noexcept override {
    ::send(sockets_.back().get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    return true;
  }
  void send(const WireMessage& message) {
    static_cast<void>(
        attempt([&] { session_ ? session_->write(message.bytes()) : static_cast<void>(push(message.bytes())); }));
  }

  /// Takes out what an input may not choose, and gets the Unix socket ready for an offer of shm.
  WireMessage with_own_names(const WireMessage& message) {
    if (message.holds<Opening>()) {
      auto opening = message.take<Opening>();
      opening.box = {};
      return WireMessage::of(opening);
    }
    if (message.holds<TransportStep>() && has(worker_connects) && keys_ && !unix_listener_)
      unix_listener_.emplace(keys_->link);
    return message;
  }

  void use_unix_socket() {
    const Domain& domain = *Internals::core(mock_context())->domain;
    if (unix_listener_) return links_.push_back(unix_listener_->accept(domain));
    if (keys_ && links_.size() < 4) links_.push_back(local::PeerLink::connect(keys_->link, domain));
  }

  void prove() {
    const Authenticator& authenticator = Internals::core(context_for(choices_))->authenticator;
    if (has(worker_connects) && last_heard_.holds<Opening>()) {
      Authenticator::Agreement agreement = authenticator.answer(last_heard_.take<Opening>());
      send(WireMessage::of(agreement.terms));
      secure(std::move(agreement.session));
    } else if (!has(worker_connects)) {
      Authenticator::Request request = authenticator.open();
      send(WireMessage::of(request.opening));
      settle();
      if (last_heard_.holds<Terms>())
        secure(authenticator.follow(std::move(request), last_heard_.take<Terms>()).session);
    }
    if (!session_) return;
    const auto offer = HandshakeSection::of(session_->export_key("transport shm")).as<local::LinkOffer>();
    keys_ = {join_key(*session_), offer.parameters("", sizeof(shm::Layout))};
    settle();
  }

  void knock() {
    dial();
    send(WireMessage::of(tcp::Knock{welcome_.token}));
    secure(std::make_unique<TlsSession>(Party::connecting, keys_->join));
  }

  void secure(std::unique_ptr<TlsSession> session) {
    session->attach(*this);
    for (unsigned round = 0; round < 50 && session; ++round) {
      worker_.progress(std::chrono::microseconds{50});
      const Result<bool> is_over = attempt([&] { return session->shake_hands(); });
      if (!is_over) return;
      if (*is_over) session_ = std::exchange(session, nullptr);
    }
  }

  /// Drives the worker until it has nothing more to say.
  void settle() {
    for (unsigned round = 0; round < 50; ++round) {
      const bool has_worked = worker_.progress(std::chrono::microseconds{50});
      accept();
      if (!listen() && !has_worked) return;
    }
  }

  void accept() {
    while (own_listener_) {
      Fd socket{::accept4(own_listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)};
      if (!socket) return;
      keep(sockets_, std::move(socket));
      if (sockets_.size() > 1) sockets_.pop_back();  // The worker does without the paths that it dials.
    }
  }

  bool listen() {
    std::array<std::byte, 4 * kib> piece{};
    if (sockets_.empty()) return false;
    const std::span room = std::span{piece}.first(std::min(piece.size(), incoming_.missing()));
    const Result<std::size_t> count = attempt([&] { return session_ ? session_->read(room) : pull(room); });
    if (!count || *count == 0) return false;
    // After the handshake, the lane's records come.
    if (!attempt([&] { incoming_.append(room.first(*count)); })) incoming_ = {};
    if (incoming_.missing() != 0) return true;
    last_heard_ = std::exchange(incoming_, {});
    if (last_heard_.holds<Welcome>()) welcome_ = last_heard_.take<Welcome>();
    return true;
  }

  unsigned choices_;
  Worker worker_{context_for(choices_), Mode::inline_progress};
  Listener listener_;
  Future<Endpoint> outcome_;

  Fd own_listener_;
  std::list<Fd> sockets_;  // The mock speaks on the last.
  WireMessage incoming_;
  WireMessage last_heard_;
  Welcome welcome_;
  std::unique_ptr<TlsSession> session_;  // That of the last socket.
  struct Keys {
    SharedKey join;
    local::LinkParameters link;
  };
  std::optional<Keys> keys_;  // From the session of the first socket.
  std::optional<local::UnixListener> unix_listener_;
  std::vector<local::PeerLink> links_;
};

std::string step(Step kind, Bytes bytes = {}) { return static_cast<char>(kind) + text_of(bytes).append(step_mark); }

/// Without the zeros at its end, which a reader takes as given.
template <class Message>
std::string message(const Message& content) {
  std::string bytes = static_cast<char>(Message::type) + text_of(bytes_of(content));
  bytes.erase(bytes.find_last_not_of('\0') + 1);
  return step(Step::message, std::as_bytes(std::span{bytes}));
}

/// A step of shm's, with a section that is long enough for any of them.
std::string shm_step() {
  const std::string bytes = static_cast<char>(TransportStep::type) + std::string{"shm"} + std::string(400, '\0');
  return step(Step::message, std::as_bytes(std::span{bytes}));
}

}  // namespace

void try_input(Bytes input) {
  std::uint8_t choices = 0;
  if (!take_front(input, choices)) return;
  Exchange exchange{choices};
  for (const Bytes each : steps_in(input, 12)) exchange.take(each);
  exchange.finish();
}

std::vector<std::string> seeds() {
  const Worker worker{mock_context(), Mode::inline_progress};
  const Introduction side = Introduction::of(test::core_of(worker).environment());
  const std::string rejection =
      message(Rejection{static_cast<std::uint64_t>(Errc::unreachable), std::string_view{"no"}});
  const std::string http = "GET / HTTP/1.1\r\n\r\n";
  std::vector<std::string> inputs;
  for (unsigned choices = 0; choices < 2 * mock_proves; ++choices) {
    const std::string hello = message(Hello{side});
    const std::string welcome = message(Welcome{side, {2, 4}, {}});
    std::string shm_steps = (choices & allows_shm) != 0 ? shm_step() + step(Step::unix_socket) + shm_step() : "";
    if (!shm_steps.empty() && (choices & worker_connects) == 0) shm_steps += shm_step();
    const std::string join = step(Step::knock) + message(tcp::Join{{1, 0}, {4 * kib, 0, 0, 1}});
    const auto plays =
        (choices & worker_connects) != 0
            ? std::vector{concat(welcome, shm_steps, message(Ready{})), welcome + rejection,
                          message(Terms{.proof = Proof::secret})}
            : std::vector{concat(hello, shm_steps, message(Done{}), join), concat(hello, join, message(Done{})),
                          concat(message(Opening{.demanded = Proof::secret, .secret_count = 2}), rejection)};
    for (const std::string& play : plays) inputs.push_back(static_cast<char>(choices) + play);
    if (choices > worker_connects) continue;
    inputs.push_back(static_cast<char>(choices) + step(Step::bytes, std::as_bytes(std::span{http})));
    inputs.push_back(static_cast<char>(choices) + step(Step::bytes, WireMessage::of(tcp::Knock{}).bytes()));
  }
  return inputs;
}

}  // namespace weft::fuzz
