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
enum Choices : std::uint8_t { worker_connects = 1, allows_shm = 2, has_secret = 4, mock_proves = 8, paths_join = 16 };
/// The first byte of a step. That of a message is followed by its type, and its body.
enum class Step : std::uint8_t { message, bytes, unix_socket, new_socket, count };

const Context& context_for(unsigned choices) {
  const auto make = [](const char* transports, const char* secret) {
    return Context{{{"transports", transports}, {"secret", secret}, {"log", "off"}}};
  };
  // Without libcrypto there are no secrets.
  static const char* const secret =
      attempt([&] { make("tcp", "a secret for the fuzzer"); }) ? "a secret for the fuzzer" : "";
  static const std::array contexts{make("tcp", ""), make("shm,tcp", ""), make("tcp", secret), make("shm,tcp", secret)};
  return contexts[(choices & (allows_shm | has_secret)) / allows_shm];
}

const Context& mock_context() {
  static const Context context{{{"transports", "shm,tcp"}}};
  return context;
}

class Exchange {
 public:
  explicit Exchange(unsigned choices) : choices_(choices), config_(test::core_of(worker_).config) {
    if (has(worker_connects)) {
      own_listener_ = listen_tcp(resolve_at_once(HostPort::parse("127.0.0.1:0")).front());
      outcome_ = worker_.connect(Address::local_of(own_listener_.get()).text());
    } else {
      listener_ = worker_.listen("127.0.0.1:0");
      outcome_ = listener_.accept();
      dial();
    }
    settle();
    if (has(mock_proves) && !config_.secrets.empty() && !sockets_.empty()) prove();
  }

  void take(Bytes step) {
    Step kind{};
    if (!take_front(step, kind) || sockets_.empty()) return;
    switch (static_cast<Step>(static_cast<unsigned>(kind) % static_cast<unsigned>(Step::count))) {
      case Step::message:
        if (std::uint8_t type = 0; take_front(step, type)) send(with_own_names({type, step}));
        break;
      case Step::bytes:
        // These could name a Unix socket that is not the mock's.
        if (!has(worker_connects) || !has(allows_shm)) send_bytes(step);
        break;
      case Step::unix_socket:
        static_cast<void>(attempt([&] { use_unix_socket(); }));
        break;
      default:
        if (!has(worker_connects) && sockets_.size() < 4) dial();
    }
    settle();
  }

  void finish() {
    const bool has_connected = outcome_.ready() && outcome_.result();
    require(!has_connected || config_.secrets.empty() || session_, "only a peer that proves the secret connects");
    own_listener_ = {};
    links_.clear();
    sockets_.clear();
    paths_.clear();
    if (has(worker_connects) && outcome_.valid())
      require(outcome_.wait_for(std::chrono::seconds{60}), "connecting ends when the peer hangs up");
  }

 private:
  [[nodiscard]] bool has(Choices choice) const { return (choices_ & choice) != 0; }

  /// A reset leaves no port in TIME_WAIT.
  static void keep(std::list<Fd>& list, Fd socket) {
    const linger at_once{1, 0};
    ::setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    list.push_back(std::move(socket));
  }

  void dial() {
    keep(sockets_, start_connect(resolve_at_once(HostPort::parse(listener_.address())).front()));
    seal_.reset();
    incoming_ = {};
  }

  void send_bytes(Bytes bytes) const { ::send(sockets_.back().get(), bytes.data(), bytes.size(), MSG_NOSIGNAL); }
  void send(const WireMessage& message) { send_bytes((seal_ ? seal_->sign(message) : message).bytes()); }

  /// Puts in what no input can know, or may choose.
  WireMessage with_own_names(const WireMessage& message) {
    if (message.holds<tcp::Join>() && message.take<tcp::Join>().token[0] % 2 == 0) {
      auto join = message.take<tcp::Join>();
      join.token = welcome_.token;
      return WireMessage::of(join);
    }
    if (!message.holds<TransportStep>() || !has(worker_connects) || !has(allows_shm)) return message;
    const auto step = message.take<TransportStep>();
    if (step.is_declined != 0 || unix_listener_) return message;
    // The first step is the offer, which has to name a socket of the mock's.
    offer_ = {random_value<std::uint64_t>(), random_value<ContextId>()};
    unix_listener_.emplace(link_parameters());
    return step.with(HandshakeSection::of(offer_));
  }

  [[nodiscard]] local::LinkParameters link_parameters() const {
    local::LinkOffer offer = offer_;
    if (session_) offer = HandshakeSection::of(session_->derive("transport shm")).as<local::LinkOffer>();
    return offer.parameters("", sizeof(shm::Layout));
  }

  void use_unix_socket() {
    const Domain& domain = *Internals::core(mock_context())->domain;
    if (unix_listener_) return links_.push_back(unix_listener_->accept(domain));
    if ((session_ || offer_.socket_number != 0) && links_.size() < 4)
      links_.push_back(local::PeerLink::connect(link_parameters(), domain));
  }

  void prove() {
    const bool is_listening = has(worker_connects);
    const WireMessage mine = is_listening ? WireMessage::of(Challenge{}) : WireMessage::of(Hello::before_proof());
    const WireMessage opening = is_listening ? last_heard_ : mine;
    send(mine);
    settle();
    const Party party = is_listening ? Party::listening : Party::connecting;
    Authenticator authenticator{party, config_.secrets, opening, is_listening ? mine : last_heard_};
    send(WireMessage::of(authenticator.proof()));
    if (!is_listening) settle();
    if (last_heard_.holds<Proof>()) session_ = authenticator.check(last_heard_.take<Proof>());
    if (session_) seal_.emplace(party, *session_);
    settle();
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
      if (sockets_.empty()) return keep(sockets_, std::move(socket));
      const WireMessage joined = WireMessage::of(tcp::Joined{});
      ::send(socket.get(), joined.bytes().data(), joined.bytes().size(), MSG_NOSIGNAL);
      keep(paths_, std::move(socket));
      if (!has(paths_join)) paths_.clear();
    }
  }

  bool listen() {
    std::array<std::byte, 4 * kib> piece{};
    const ssize_t count =
        sockets_.empty() ? 0
                         : ::recv(sockets_.back().get(), piece.data(), std::min(piece.size(), incoming_.missing()), 0);
    if (count <= 0) return false;
    // After the handshake, the lane's records come.
    if (!attempt([&] { incoming_.append(std::span{piece}.first(static_cast<std::size_t>(count))); })) incoming_ = {};
    if (incoming_.missing() != 0) return true;
    last_heard_ = std::exchange(incoming_, {});
    if (last_heard_.holds<Welcome>()) welcome_ = last_heard_.take<Welcome>();
    if (!session_ && last_heard_.holds<TransportStep>() &&
        last_heard_.body().size() == sizeof(TransportStep) + sizeof offer_)
      offer_ = HandshakeSection{last_heard_.body().subspan(sizeof(TransportStep))}.as<local::LinkOffer>();
    return true;
  }

  unsigned choices_;
  Worker worker_{context_for(choices_), Mode::inline_progress};
  const Config& config_;
  Listener listener_;
  Future<Endpoint> outcome_;

  Fd own_listener_;
  std::list<Fd> sockets_;  // The mock speaks on the last.
  std::list<Fd> paths_;
  WireMessage incoming_;
  WireMessage last_heard_;
  Welcome welcome_;
  local::LinkOffer offer_;
  std::optional<SessionKey> session_;
  std::optional<MessageSigner> seal_;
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
  Introduction side = Introduction::of(test::core_of(worker).environment());
  const std::string rejection =
      message(Rejection{static_cast<std::uint64_t>(Errc::unreachable), std::string_view{"no"}});
  const std::string http = "GET / HTTP/1.1\r\n\r\n";
  std::vector<std::string> inputs;
  for (unsigned choices = 0; choices < 2 * paths_join; ++choices) {
    side.has_secret = Internals::core(context_for(choices))->config.secrets.empty() ? 0 : 1;
    const std::string hello = message(Hello{side});
    const std::string welcome = message(Welcome{side, {2, 4}, {}});
    std::string shm_steps = (choices & allows_shm) != 0 ? shm_step() + step(Step::unix_socket) + shm_step() : "";
    if (!shm_steps.empty() && (choices & worker_connects) == 0) shm_steps += shm_step();
    const std::string join = step(Step::new_socket) + message(tcp::Join{{}, {1, 0}, {4 * kib, 0, 0, 1}});
    const auto plays =
        (choices & worker_connects) != 0
            ? std::vector{concat(welcome, shm_steps, message(Ready{})), welcome + rejection,
                          message(Challenge{}) + message(Proof{})}
            : std::vector{concat(hello, shm_steps, message(Done{}), join), concat(hello, join, message(Proof{})),
                          concat(hello, message(Proof{}), rejection)};
    for (const std::string& play : plays) inputs.push_back(static_cast<char>(choices) + play);
    if (choices > worker_connects) continue;
    inputs.push_back(static_cast<char>(choices) + step(Step::bytes, std::as_bytes(std::span{http})));
    inputs.push_back(static_cast<char>(choices) + step(Step::bytes, WireMessage::of(Hello{side}).bytes()));
  }
  return inputs;
}

}  // namespace weft::fuzz
