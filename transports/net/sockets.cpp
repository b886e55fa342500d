// The system calls behind sockets.hpp.
#include "transports/net/sockets.hpp"

#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <cerrno>

#include "engine/support/own_sockets.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

void set_option(int socket, int level, int option, int value) noexcept {
  ::setsockopt(socket, level, option, &value, sizeof value);
}

Fd open_socket(const Address& address, Errc unsupported) {
  Fd fd = open_own_socket(address.family(), SOCK_STREAM);
  if (!fd && errno == EAFNOSUPPORT) make_error(unsupported, "this system has no IPv6").raise();
  if (!fd) throw_system_error("open a socket");
  return fd;
}

[[noreturn]] void throw_connect_error(int number) {
  if (number == ECONNREFUSED) {
    make_error(Errc::connection_refused,
               "connection refused: nothing listens there. Check the address, and that the "
               "peer listens before this side connects.")
        .raise();
  }
  if (number == ECONNRESET || number == EPIPE)  // The listener went away with this connection in its queue.
    make_error(Errc::connection_refused, "the peer ended the connection before the handshake").raise();
  Error{number == ETIMEDOUT ? Errc::timed_out : Errc::unreachable, system_message(number)}.raise();
}

}  // namespace

Fd listen_tcp(const Address& address) {
  Fd fd = open_socket(address, Errc::address_unavailable);
  set_option(fd.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.is_v6 != 0) set_option(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  sockaddr_storage storage{};
  const socklen_t size = address.to(storage);
  if (::bind(fd.get(), reinterpret_cast<sockaddr*>(&storage), size) != 0 || ::listen(fd.get(), SOMAXCONN) != 0) {
    const int number = errno;
    make_error(Errc::address_unavailable, "listen on ", address.text(), ": ", system_message(number),
               number == EADDRINUSE ? ". Choose another port, or 0 for a free one." : "")
        .raise();
  }
  return fd;
}

Fd start_connect(const Address& address, const std::string& device) {
  Fd fd = open_socket(address, Errc::unreachable);
  // Routing alone would send two rails on one subnet down one link. If binding is refused, routing decides.
  if (!device.empty()) {
    ::setsockopt(fd.get(), SOL_SOCKET, SO_BINDTODEVICE, device.c_str(), static_cast<socklen_t>(device.size()));
  }
  sockaddr_storage storage{};
  const socklen_t size = address.to(storage);
  if (::connect(fd.get(), reinterpret_cast<sockaddr*>(&storage), size) != 0 && errno != EINPROGRESS && errno != EINTR) {
    throw_connect_error(errno);
  }
  return fd;
}

void check_connected(int socket) {
  int number = 0;
  socklen_t size = sizeof number;
  if (::getsockopt(socket, SOL_SOCKET, SO_ERROR, &number, &size) != 0) number = errno;
  if (number != 0) throw_connect_error(number);
  // On one host, a port that nobody listens on may be picked as the socket's own, and TCP then connects it to itself.
  if (Address::local_of(socket) == Address::peer_of(socket)) throw_connect_error(ECONNREFUSED);
}

std::chrono::milliseconds time_queued(int socket) noexcept {
  tcp_info info{};
  socklen_t size = sizeof info;
  ::getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  // Until something is sent, this counts from when the connection was made.
  return std::chrono::milliseconds{info.tcpi_last_data_sent};
}

void disable_nagle(int socket) noexcept { set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1); }

void tune_socket(int socket, std::chrono::nanoseconds keepalive) noexcept {
  const auto milliseconds = static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(keepalive).count());
  const int idle_s = std::max(1, milliseconds / 3000);
  const int interval_s = std::max(1, milliseconds / 10'000);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, idle_s);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, interval_s);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, std::max(4, (milliseconds / 1000 - idle_s) / interval_s + 1));
  // A socket with data waiting gets no keep-alive probes, only resending that backs off. Linux 6.15 can cap that.
  constexpr int rto_max_ms = 44;  // TCP_RTO_MAX_MS, which older headers lack.
  set_option(socket, IPPROTO_TCP, rto_max_ms, std::clamp(milliseconds / 4, 1000, 120'000));
}

SocketHealth health_of(int socket) noexcept {
  SocketHealth health;
  int queued = 0;
  tcp_info info{};
  socklen_t size = sizeof info;
  if (::ioctl(socket, SIOCOUTQ, &queued) != 0 || ::getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) != 0)
    return health;
  if (info.tcpi_state != TCP_CLOSE) health.unacknowledged_bytes = static_cast<std::uint64_t>(queued);
  health.silence = std::chrono::milliseconds{std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv)};
  // A live receiver answers the probes of its closed window, which sets their count back.
  if (info.tcpi_retransmits > 1 || info.tcpi_probes > 1)
    health.unanswered = std::chrono::milliseconds{info.tcpi_last_ack_recv};
  return health;
}

}  // namespace weft::detail
