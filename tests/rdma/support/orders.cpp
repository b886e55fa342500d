// The sockets behind orders. Each side writes its text, and ends it by closing its half of the connection.
#include "rdma/support/orders.hpp"

#include <arpa/inet.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <optional>
#include <system_error>
#include <thread>

namespace weft::test {
namespace {

constexpr std::uint16_t order_port = 17471;
/// The other host may still be booting, or running other tests.
constexpr std::chrono::seconds arrival_limit{600};
constexpr std::chrono::seconds answer_limit{90};

class OrderSocket {
 public:
  OrderSocket() : OrderSocket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {}
  OrderSocket(const OrderSocket&) = delete;
  OrderSocket& operator=(const OrderSocket&) = delete;
  ~OrderSocket() { ::close(socket_); }

  void listen() const {
    const int yes = 1;
    ::setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    check(at("0.0.0.0", ::bind), "bind");
    check(::listen(socket_, 8), "listen");
    limit(SO_RCVTIMEO, arrival_limit);
  }
  [[nodiscard]] OrderSocket accept() const {
    return OrderSocket{check(::accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC), "waiting for the tests")};
  }
  void connect(const std::string& host) const { check(at(host, ::connect), "connecting to " + host); }

  void say(const std::string& text) const {
    check(::send(socket_, text.data(), text.size(), MSG_NOSIGNAL), "sending " + text);
    ::shutdown(socket_, SHUT_WR);
  }
  [[nodiscard]] std::string hear() const {
    std::string text(4096, '\0');
    text.resize(check(::recv(socket_, text.data(), text.size(), MSG_WAITALL), "waiting for the other host"));
    return text;
  }

  /// Waits for this socket or for `other`, and says whether this one alone has something.
  [[nodiscard]] bool speaks_before(const OrderSocket& other) const {
    std::array<pollfd, 2> both{{{socket_, POLLIN, 0}, {other.socket_, POLLIN, 0}}};
    if (check(::poll(both.data(), both.size(), std::chrono::milliseconds{arrival_limit}.count()), "poll") == 0) {
      throw std::runtime_error("the tests have fallen silent");
    }
    return both[1].revents == 0;
  }

 private:
  explicit OrderSocket(int socket) : socket_(check(socket, "socket")) {
    limit(SO_RCVTIMEO, answer_limit);
    limit(SO_SNDTIMEO, answer_limit);
  }
  template <class Number>
  static Number check(Number outcome, const std::string& what) {
    if (outcome < 0) throw std::system_error(errno, std::generic_category(), what);
    return outcome;
  }
  void limit(int option, std::chrono::seconds time) const {
    const timeval value{time.count(), 0};
    ::setsockopt(socket_, SOL_SOCKET, option, &value, sizeof value);
  }
  int at(const std::string& host, int (*call)(int, const sockaddr*, socklen_t)) const {
    sockaddr_in address{AF_INET, htons(order_port), {}, {}};
    if (::inet_pton(AF_INET, host.c_str(), &address.sin_addr) != 1) {
      throw std::invalid_argument('"' + host + "\" is not an IPv4 address");
    }
    return call(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address);
  }

  int socket_;
};

std::string& met_host() {
  static std::string host;
  return host;
}

}  // namespace

void serve_orders(const std::function<std::string(const std::string& order)>& obey) {
  const OrderSocket door;
  door.listen();
  const OrderSocket lifeline = door.accept();
  while (door.speaks_before(lifeline)) {
    const OrderSocket client = door.accept();
    try {
      client.say('+' + obey(client.hear()));
    } catch (const std::exception& exception) {
      client.say(std::string{'-'} + exception.what());
    }
  }
}

void meet_server(const std::string& host) {
  static std::optional<OrderSocket> lifeline;
  const auto deadline = std::chrono::steady_clock::now() + arrival_limit;
  while (met_host().empty()) {
    try {
      lifeline.emplace().connect(host);
      met_host() = host;
    } catch (const std::system_error&) {
      if (std::chrono::steady_clock::now() > deadline) throw;
      std::this_thread::sleep_for(std::chrono::milliseconds{200});
    }
  }
}

const std::string& server_host() { return met_host(); }

std::string give_order(const std::string& host, const std::string& order) {
  const OrderSocket server;
  server.connect(host);
  server.say(order);
  const std::string answer = server.hear();
  if (!answer.starts_with('+')) throw std::runtime_error("the other host failed at \"" + order + "\": " + answer);
  return answer.substr(1);
}

}  // namespace weft::test
