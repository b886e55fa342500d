// A second host on a private network, which listens on all its addresses and offers memory.
#pragma once

#include "processes/network.hpp"
#include "processes/party.hpp"

namespace weft::test {

/// Link `n` is the interface `rail<n>` on both hosts, with 10.77.n.1/24 here and 10.77.n.2/24 there.
class FarHost {
 public:
  static constexpr std::size_t memory_size = (sanitized ? 16 : 32) * MiB;
  static constexpr std::uint64_t seed = 77;

  FarHost(const Network& here, int links);

  /// As in `Network`, on the far host.
  void ip(const std::string& arguments) const;
  void await_carrier(const std::string& interface) const;

  /// Starts its worker, once, and connects `side` to it over link 0. Returns its memory, which holds the pattern for
  /// `seed`, or why there is no connection.
  Result<RemoteRegion> connect(Side& side, const Settings& far_settings) const;

  /// To stop it. It takes no command meanwhile.
  Child& process() { return child_; }

 private:
  Child child_;
};

}  // namespace weft::test
