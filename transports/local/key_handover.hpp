// How two processes of one user on one host come to share a key with no set-up. The connecting side opens a Unix
// socket and names it over tcp, and the listening side drops a random key into it. Each asks the kernel whose the other
// end is. Neither ever waits for the other.
//
// Where the kernel does not say, a message tells instead. The key's own message names the listening side. The
// connecting side sends it back before it starts TLS, and the listening side checks that receipt once TLS is done.
#pragma once

#include <optional>

#include "engine/support/system.hpp"
#include "transports/tls/session.hpp"

namespace weft::detail::local {

struct KeyBoxName {
  std::uint64_t socket_number = 0;
  std::uint64_t token = 0;  ///< Comes back with the key. Other users can list sockets, but do not see this.
};

struct HandedKey {
  SharedKey key;
  Fd awaiting_receipt;  ///< Open if the kernel has not said whose the box is.

  /// Call it once, when the other side has shown that it has the key.
  [[nodiscard]] bool went_to_own_user() const;
};

/// Drops a new key into that box. Nothing if the box is not on this host, or is known to be another user's.
std::optional<HandedKey> hand_key_over(const KeyBoxName& name, const std::string& directory);

class KeyBox : Immovable {
 public:
  /// It is in this network namespace and, unless that is empty, in `directory`.
  explicit KeyBox(const std::string& directory);
  ~KeyBox();

  struct Delivery {
    SharedKey key;
    bool is_from_this_namespace;
    bool is_from_own_user;
  };
  /// Nothing unless the side that was told the name has dropped a key in.
  [[nodiscard]] std::optional<Delivery> collect() const;

  const KeyBoxName name = random_value<KeyBoxName>();

 private:
  Fd abstract_;
  Fd in_directory_;
  std::string path_;
};

}  // namespace weft::detail::local
