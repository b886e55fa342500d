// Who may connect. The two messages before TLS settle how the sides prove themselves, and TLS does the proving.
//
// Nothing protects those two, and nothing needs to: a side agrees only to a way that its own settings name.
#pragma once

#include "transports/connect/connection.hpp"
#include "transports/local/key_handover.hpp"

namespace weft::detail {

enum class Proof : std::uint32_t {
  none,  ///< WEFT_ALLOW=anyone. TLS then runs with a key of zeros, which keeps out only those who merely listen in.
  user,  ///< One user's processes on one host.
  secret,
  certificate,
};

/// The first message. Its type and its first two words are the same in every version, as are those of `Terms`.
struct Opening {
  static constexpr std::uint16_t type = 1;
  std::uint32_t version = wire_version;
  std::uint32_t oldest_version = wire_version;
  Proof demanded = Proof::user;
  std::uint32_t secret_count = 0;
  std::array<NamedKey::Name, 2> secrets{};
  local::KeyBoxName box{};  ///< Without a secret or a certificate.
};

/// The answer to an `Opening`.
struct Terms {
  static constexpr std::uint16_t type = 2;
  std::uint32_t version = wire_version;
  std::uint32_t oldest_version = wire_version;
  Proof proof = Proof::user;
  std::uint32_t secret_index = 0;  ///< Into the opening's.
};

/// What a context proves itself with, and demands of its peers. Any thread may call.
class Authenticator {
 public:
  /// Throws `Errc::invalid_setting`.
  explicit Authenticator(const Config& config);
  /// For connecting with that secret alone.
  Authenticator(const Config& config, std::string_view secret);

  struct Request {
    Opening opening;
    std::unique_ptr<local::KeyBox> box;
  };
  struct Agreement {
    Terms terms;
    std::unique_ptr<TlsSession> session;  ///< Its handshake is yet to run.
    bool is_in_this_namespace = false;    ///< For the connecting side: the peer is this user's, on the same network.
    std::optional<local::HandedKey> handed{};  ///< For the listening side, until `confirm`.
  };

  /// The connecting side begins with `open`, and ends with `follow`. The listening side `answer`s in between.
  /// The last two throw, and say what to set, if the two sides' settings do not fit.
  [[nodiscard]] Request open() const;
  [[nodiscard]] Agreement answer(const Opening& opening) const;
  [[nodiscard]] Agreement follow(Request request, const Terms& terms) const;
  /// The listening side's last step, after TLS. It throws like `answer`, or may lower the proof to none.
  void confirm(const Opening& opening, Agreement& agreement) const;

 private:
  [[nodiscard]] Agreement agree(Party party, Terms terms, const SharedKey& key = {}) const;

  const Config& config_;
  Proof demanded_;
  std::vector<NamedKey> secrets_;
  std::optional<Certificates> certificates_;
};

/// Throws `Errc::protocol_error`, naming the side to upgrade, unless the two versions are the same.
void check_versions(std::uint32_t connecting, std::uint32_t listening);
/// How the peer was authenticated, for `explain()`.
std::string describe(Proof proof, const TlsSession& session);

}  // namespace weft::detail
