// TLS 1.3, by OpenSSL. It knows no socket, so it cannot block or raise SIGPIPE.
#pragma once

#include <array>
#include <memory>
#include <string>

#include "engine/settings/config.hpp"
#include "engine/support/containers.hpp"
#include "engine/support/system.hpp"

struct ssl_st;
struct ssl_ctx_st;

namespace weft::detail {

enum class Party : std::uint8_t { connecting, listening };
using SharedKey = std::array<std::byte, 32>;

/// Starts OpenSSL, which can be tried only once. So it is done early, and not when a connection finds memory short.
void prepare_tls();

/// What a secret stands for on the wire. Neither part tells anything of the other.
struct NamedKey {
  using Name = std::array<std::byte, 16>;

  /// Takes a tenth of a second and 32 MiB, as does each guess at the secret.
  static NamedKey stretch(std::string_view secret);

  SharedKey key;
  Name name;
};

/// This side's certificate and private key, and the authorities that a peer's must come from.
class Certificates {
 public:
  /// Throws `Errc::invalid_setting`, and names the file at fault.
  explicit Certificates(const Config& config);

 private:
  friend class TlsSession;
  std::shared_ptr<ssl_ctx_st> context_;
};

/// One end of one connection. After a call has thrown, the session is of no more use.
class TlsSession : Immovable {
 public:
  /// The most plain bytes in one record, and the most that writing one adds.
  static constexpr std::size_t max_record = 16 * kib, max_overhead = 512;

  /// What carries the encrypted bytes.
  class Wire {
   public:
    /// Returns how much of `room` it has filled, which is 0 if nothing is there now. No more is asked for than the
    /// present record lacks, so plain bytes may follow the last record.
    virtual std::size_t pull(std::span<std::byte> room) noexcept = 0;
    /// Takes all of `bytes`, or returns false.
    virtual bool push(Bytes bytes) noexcept = 0;

   protected:
    ~Wire() = default;
  };

  /// A random key that ends with its connection, or one that outlasts it.
  enum class KeyLife : std::uint8_t { fleeting, lasting };

  /// Both ends prove `key`. The traffic's keys come from a Diffie-Hellman exchange too, so `key` opens no recording.
  TlsSession(Party party, const SharedKey& key, KeyLife life = KeyLife::fleeting);
  TlsSession(Party party, const Certificates& certificates);
  ~TlsSession();

  void attach(Wire& wire) noexcept { wire_ = &wire; }
  /// True once the handshake is over, and false if it needs more input. Throws `Errc::connection_refused`.
  bool shake_hands();

  /// Gives bytes of at most one record, and only if all of that is genuine. Throws if it is not.
  std::size_t read(std::span<std::byte> room);
  /// Whether `read` has left a part of a record.
  [[nodiscard]] bool has_unread() const noexcept;
  void write(Bytes bytes);

  /// A key that only the two ends know. That of one label tells nothing of another's.
  [[nodiscard]] SharedKey export_key(std::string_view label) const;
  /// The subject of the peer's certificate, or empty.
  [[nodiscard]] std::string peer_subject() const;

 private:
  friend struct TlsCallbacks;
  TlsSession(Party party, ssl_ctx_st* context);
  /// Throws, unless the call that returned `result` only lacks input.
  void check(int result, Errc code) const;

  ssl_st* ssl_;
  Wire* wire_ = nullptr;
  SharedKey key_{};
  std::uint32_t writes_with_this_key_ = 0;
};

}  // namespace weft::detail
