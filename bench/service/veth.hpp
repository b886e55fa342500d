// A veth pair between this process and its child, each in a network namespace of its own that ends with it.
#pragma once

#include <array>

namespace weft::bench {

struct Interface {
  const char* name;
  const char* host;
};
inline constexpr Interface loopback{"lo", "127.0.0.1"};
inline constexpr std::array veth_ends{Interface{"near0", "10.77.0.1"}, Interface{"far0", "10.77.0.2"}};

/// For a user other than root. Call it before the two processes are forked.
void gain_rights_to_namespaces();
void join_by_veth();

}  // namespace weft::bench
