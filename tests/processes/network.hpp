// Hosts on a private network: processes in network namespaces of their own, joined by veth links.
#pragma once

#include "processes/child.hpp"

#include <gtest/gtest.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace weft::test {

/// The launcher for a child in a new network namespace.
std::vector<std::string> new_network_namespace();
/// Why this machine cannot make namespaces and links, if it cannot.
std::optional<std::string> why_no_private_network();

/// The network of a process in a new namespace: at first loopback alone. It vanishes with the process.
class Network {
 public:
  /// Throws unless this process is in another namespace than its parent, so the machine's own is never changed.
  explicit Network(const Channel& parent);
  /// The parent's part in that check.
  static void introduce(const Channel& child);

  /// Runs `ip` with these arguments, and throws if it fails.
  void ip(const std::string& arguments) const;
  /// Returns when the interface has its carrier, which the kernel reports some time after both ends are up.
  void await_carrier(const std::string& interface) const;

  /// The kernel's own counts for this namespace.
  [[nodiscard]] std::uint64_t bytes_received(const std::string& interface) const;
  [[nodiscard]] std::uint64_t connections_dialled() const;
};

/// Sets WEFT_SECRET for this process and its later children, or with null unsets it. No other thread may be running.
void set_secret_of_hosts(const char* secret);

/// Runs `Body`, a lambda without captures that takes a `Network`, in a new namespace, or skips the test. Its hosts
/// share a secret.
template <class Body>
void on_private_network(Body /*body*/) {
  if (const std::optional<std::string> reason = why_no_private_network()) GTEST_SKIP() << *reason;
  const Child host{[](const Channel& parent) {
                     set_secret_of_hosts("on every host");
                     Body{}(Network{parent});
                   },
                   new_network_namespace()};
  Network::introduce(host);
}

}  // namespace weft::test
