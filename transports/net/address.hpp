// Addresses: the text that users write, and what the kernel takes.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace weft::detail {

/// `host:port`, taken apart.
struct HostPort {
  std::string host;
  std::uint16_t port = 0;

  /// Throws `Errc::invalid_argument`. A missing host is loopback.
  static HostPort parse(std::string_view text);
};

/// An IPv4 or IPv6 address with a port. It crosses the wire as it is.
struct Address {
  std::array<std::uint8_t, 16> ip{};  ///< IPv4 takes the first four bytes.
  std::uint32_t scope = 0;
  std::uint16_t port = 0;
  std::uint16_t is_v6 = 0;

  /// An IPv4-mapped IPv6 address becomes a plain IPv4 one.
  static Address from(const sockaddr* address);
  static Address local_of(int socket);
  static Address peer_of(int socket);
  /// Returns the size used.
  socklen_t to(sockaddr_storage& storage) const noexcept;

  [[nodiscard]] int family() const noexcept { return is_v6 != 0 ? AF_INET6 : AF_INET; }
  [[nodiscard]] bool same_ip(const Address& other) const noexcept { return is_v6 == other.is_v6 && ip == other.ip; }
  [[nodiscard]] bool is_wildcard() const noexcept { return ip == decltype(ip){}; }
  [[nodiscard]] bool is_loopback() const noexcept;
  [[nodiscard]] std::string text() const;
  friend bool operator==(const Address&, const Address&) = default;
};
static_assert(sizeof(Address) == 24);

/// The addresses of a numeric host or of `localhost`; none for a name that needs a look-up.
std::vector<Address> resolve_at_once(const HostPort& name);
/// Blocks for as long as the name service takes. Throws `Errc::unreachable`.
std::vector<Address> resolve(const HostPort& name);
/// Like `resolve`. But the hosts file may map this machine's own name to loopback, as Debian's does, while other hosts
/// know that name by its real addresses. It then means all of them.
Address resolve_for_listening(const HostPort& name);

/// One address of a network interface that is up.
struct Interface {
  std::string name;
  Address address;
  Address mask;

  [[nodiscard]] bool is_on_subnet(const Address& other) const noexcept;
};
std::vector<Interface> list_interfaces();

/// `bound` itself, unless it is a wildcard, which would lead a peer to its own host. Then it is the address of the
/// first of `preferred_devices` that has one, or else of the default route's interface, of any other, or of loopback.
Address reachable_address(const Address& bound, const std::vector<std::string>& preferred_devices);

}  // namespace weft::detail
