// How two processes of one user on one host come to share a key with no set-up. The connecting side opens a Unix
// socket and names it over tcp, and the listening side drops a random key into it. Each asks the kernel whose the other
// end is. Neither ever waits for the other.
#pragma once

#include <optional>

#include "transports/tls/session.hpp"

namespace weft::detail::local {

struct KeyBoxName {
  std::uint64_t socket_number = 0;
  std::uint64_t token = 0;  ///< Comes back with the key. Other users can list sockets, but do not see this.
};

/// Drops a new key into that box. Nothing if the box is not on this host, or is another user's.
std::optional<SharedKey> hand_key_over(const KeyBoxName& name, const std::string& directory);

class KeyBox : Immovable {
 public:
  /// It is in this network namespace and, unless that is empty, in `directory`.
  explicit KeyBox(const std::string& directory);
  ~KeyBox();

  struct Delivery {
    SharedKey key;
    bool is_from_this_namespace;
  };
  /// Nothing unless a process of this user has dropped a key in.
  [[nodiscard]] std::optional<Delivery> collect() const;

  const KeyBoxName name = random_value<KeyBoxName>();

 private:
  Fd abstract_;
  Fd in_directory_;
  std::string path_;
};

}  // namespace weft::detail::local
