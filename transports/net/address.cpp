// Parsing, printing and looking up addresses.
#include "transports/net/address.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <unistd.h>

#include <charconv>
#include <cstring>
#include <memory>

#include "engine/settings/words.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

int look_up(const HostPort& name, int flags, std::vector<Address>& addresses) {
  addrinfo hints{};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(name.host.c_str(), nullptr, &hints, &found); error != 0) return error;
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner{found, ::freeaddrinfo};
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    addresses.emplace_back(Address::from(entry->ai_addr)).port = name.port;
  }
  return 0;
}

Address name_of(int socket, int (*get)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  return get(socket, address, &size) == 0 ? Address::from(address) : Address{};
}

}  // namespace

HostPort HostPort::parse(std::string_view text) {
  const auto refuse = [&](const char* reason) {
    make_error(Errc::invalid_argument, "the address \"", text, "\" ", reason, ". Write host:port, or [ipv6]:port.")
        .raise();
  };
  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || text.ends_with(']')) refuse("has no port");
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']') && host.size() > 2) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find_first_of(":[]") != std::string_view::npos) {
    refuse("has a stray colon or bracket");
  }
  if (host.find_first_of(std::string_view{" \t\r\n/\0", 6}) != std::string_view::npos) refuse("has no valid host");
  HostPort name{std::string{host.empty() ? "127.0.0.1" : host == "*" ? "0.0.0.0" : host}};
  const std::string_view port = text.substr(colon + 1);
  const char* end = std::to_address(port.end());
  const auto [stop, error] = std::from_chars(std::to_address(port.begin()), end, name.port);
  if (error != std::errc{} || stop != end) refuse("has a port that is not a number from 0 to 65535");
  return name;
}

Address Address::from(const sockaddr* address) {
  Address result;
  if (address->sa_family == AF_INET) {
    sockaddr_in v4{};
    std::memcpy(&v4, address, sizeof v4);
    std::memcpy(result.ip.data(), &v4.sin_addr, 4);
    result.port = ntohs(v4.sin_port);
  } else if (address->sa_family == AF_INET6) {
    sockaddr_in6 v6{};
    std::memcpy(&v6, address, sizeof v6);
    result.is_v6 = IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr) ? 0 : 1;
    const std::size_t size = result.is_v6 != 0 ? 16 : 4;
    std::memcpy(result.ip.data(), &v6.sin6_addr.s6_addr[16 - size], size);
    result.scope = v6.sin6_scope_id;
    result.port = ntohs(v6.sin6_port);
  }
  return result;
}

Address Address::local_of(int socket) { return name_of(socket, ::getsockname); }
Address Address::peer_of(int socket) { return name_of(socket, ::getpeername); }

socklen_t Address::to(sockaddr_storage& storage) const noexcept {
  if (is_v6 != 0) {
    sockaddr_in6 v6{
        .sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_flowinfo = 0, .sin6_addr = {}, .sin6_scope_id = scope};
    std::memcpy(&v6.sin6_addr, ip.data(), 16);
    std::memcpy(&storage, &v6, sizeof v6);
    return sizeof v6;
  }
  sockaddr_in v4{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {}, .sin_zero = {}};
  std::memcpy(&v4.sin_addr, ip.data(), 4);
  std::memcpy(&storage, &v4, sizeof v4);
  return sizeof v4;
}

bool Address::is_loopback() const noexcept {
  return is_v6 != 0 ? std::memcmp(ip.data(), &in6addr_loopback, ip.size()) == 0 : ip[0] == 127;
}

std::string Address::text() const {
  std::array<char, INET6_ADDRSTRLEN> host{};
  ::inet_ntop(family(), ip.data(), host.data(), host.size());
  if (is_v6 == 0) return concat(host.data(), ":", port);
  return concat("[", host.data(), scope != 0 ? concat("%", scope) : "", "]:", port);
}

std::vector<Address> resolve_at_once(const HostPort& name) {
  std::vector<Address> addresses;
  if (name.host == "localhost") {
    for (const char* host : {"127.0.0.1", "::1"}) look_up({host, name.port}, AI_NUMERICHOST, addresses);
  } else {
    look_up(name, AI_NUMERICHOST, addresses);
  }
  return addresses;
}

std::vector<Address> resolve(const HostPort& name) {
  std::vector<Address> addresses = resolve_at_once(name);
  if (const int error = addresses.empty() ? look_up(name, 0, addresses) : 0; error != 0) {
    make_error(Errc::unreachable, "cannot resolve the host \"", name.host, "\": ", ::gai_strerror(error)).raise();
  }
  return addresses;
}

Address resolve_for_listening(const HostPort& name) {
  Address address = resolve(name).front();
  std::array<char, 256> own{};
  ::gethostname(own.data(), own.size() - 1);
  const auto first_label = [](std::string_view host) { return folded(host.substr(0, host.find('.'))); };
  const bool is_debians = address.is_v6 == 0 && address.ip == decltype(address.ip){127, 0, 1, 1};
  const std::string label = first_label(name.host);
  const bool is_own =
      label != "localhost" && resolve_at_once(name).empty() && (is_debians || label == first_label(own.data()));
  if (is_own && address.is_loopback()) address.ip = {};
  return address;
}

bool Interface::is_on_subnet(const Address& other) const noexcept {
  bool is_same = address.is_v6 == other.is_v6;
  for (std::size_t i = 0; i < mask.ip.size(); ++i) is_same &= ((address.ip[i] ^ other.ip[i]) & mask.ip[i]) == 0;
  return is_same;
}

std::vector<Interface> list_interfaces() {
  ifaddrs* found = nullptr;
  if (::getifaddrs(&found) != 0) return {};
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner{found, ::freeifaddrs};
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = found; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_netmask == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    if (entry->ifa_addr->sa_family != AF_INET && entry->ifa_addr->sa_family != AF_INET6) continue;
    const Address address = Address::from(entry->ifa_addr);
    const std::string_view label = entry->ifa_name;  // An alias is "eth0:1".
    // A link-local address means nothing without its scope, which differs from host to host.
    if (address.scope == 0) {
      interfaces.push_back({std::string{label.substr(0, label.find(':'))}, address, Address::from(entry->ifa_netmask)});
    }
  }
  return interfaces;
}

}  // namespace weft::detail
