// The only file that sees OpenSSL. It leaves nothing in the thread's queue of errors, which the host program reads too.
#include "transports/tls/session.hpp"

#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include "engine/settings/key_value_file.hpp"
#include "engine/support/fork.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

template <auto Free>
using FreeWith = std::integral_constant<decltype(Free), Free>;
using OwnedBio = std::unique_ptr<BIO, FreeWith<&::BIO_free>>;
using OwnedCertificate = std::unique_ptr<X509, FreeWith<&::X509_free>>;

/// AES-GCM is good for 2^24 records under one key, and OpenSSL does not count them.
constexpr std::uint32_t writes_per_key = 1U << 16U;
constexpr std::array<unsigned char, 4> key_identity{'w', 'e', 'f', 't'};

/// Holds a fork back while OpenSSL sets something up. It takes process-wide locks then, and has no fork handler for
/// them.
class ForkGuard {
  ProcessMutex own_;
  std::scoped_lock<ProcessMutex> lock_{own_};
};

/// Empties the queue of errors, and gives the first.
std::string take_tls_error() {
  const char* reason = ::ERR_reason_error_string(::ERR_peek_error());
  ::ERR_clear_error();
  return reason != nullptr ? reason : "no reason is given";
}

void require_tls(bool has_worked, const char* what) {
  if (!has_worked) make_error(Errc::out_of_resources, "OpenSSL cannot ", what, ": ", take_tls_error()).raise();
}

/// The system's openssl.cnf is left to choose the groups and the kinds of signature.
std::shared_ptr<SSL_CTX> make_tls_context() {
  std::shared_ptr<SSL_CTX> owner{::SSL_CTX_new(::TLS_method()), ::SSL_CTX_free};
  SSL_CTX* context = owner.get();
  require_tls(context != nullptr && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
                  SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) == 1 &&
                  ::SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1 &&
                  ::SSL_CTX_set_num_tickets(context, 0) == 1 && ::SSL_CTX_set_block_padding(context, 0) == 1,
              "set TLS 1.3 up");
  ::SSL_CTX_clear_options(context, SSL_OP_ENABLE_MIDDLEBOX_COMPAT | SSL_OP_ALLOW_NO_DHE_KEX);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  // An idle session holds no buffers, and one call handles one record, whatever the peer goes on sending.
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
  SSL_CTX_clear_mode(context, SSL_MODE_AUTO_RETRY);
  // With a shared key there are no authorities, so a peer that shows a certificate in place of the key fails.
  ::SSL_CTX_set_cert_store(context, ::X509_STORE_new());
  require_tls(::SSL_CTX_get_cert_store(context) != nullptr, "make a store of certificates");
  ::SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  return owner;
}

/// A file in PEM format, and the setting that names it.
class PemFile {
 public:
  PemFile(const char* setting, const std::string& path)
      : setting_(setting),
        path_(path),
        text_(read_text_file(path, setting)),
        rest_(::BIO_new_mem_buf(text_.data(), static_cast<int>(text_.size()))) {
    require_tls(rest_ != nullptr, "read from memory");
  }

  std::vector<OwnedCertificate> certificates() {
    std::vector<OwnedCertificate> all;
    ::ERR_clear_error();
    while (X509* next = ::PEM_read_bio_X509(rest_.get(), nullptr, no_passphrase, nullptr)) all.emplace_back(next);
    require(ERR_GET_REASON(::ERR_peek_last_error()) == PEM_R_NO_START_LINE, "holds a damaged certificate");
    require(!all.empty(), "holds no certificate in PEM format");
    ::ERR_clear_error();
    return all;
  }

  auto private_key() {
    std::unique_ptr<EVP_PKEY, FreeWith<&::EVP_PKEY_free>> key{
        ::PEM_read_bio_PrivateKey(rest_.get(), nullptr, no_passphrase, nullptr)};
    require(key != nullptr, "holds no private key in PEM format, or one with a passphrase");
    return key;
  }

  void require(bool is_right, const char* fault) const {
    if (!is_right) refuse_setting(setting_, ": \"", path_, "\" ", fault, " (", take_tls_error(), ")");
  }

 private:
  /// Without this, OpenSSL would ask at the terminal.
  static int no_passphrase(char* /*room*/, int /*size*/, int /*is_writing*/, void* /*data*/) { return -1; }

  const char* setting_;
  std::string path_;
  std::string text_;
  OwnedBio rest_;
};

}  // namespace

/// What OpenSSL calls, and what all sessions of the process share.
struct TlsCallbacks {
  /// Never destroyed, as workers may still run while the process exits.
  static const TlsCallbacks& get() {
    return made_once([] { return TlsCallbacks{}; });
  }

  TlsCallbacks() {
    const ForkGuard guard;
    // For the same reason OpenSSL must not free its tables then. That is its default from version 4.
    require_tls(::OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr) == 1, "start");
    with_shared_keys = make_tls_context();
    ::SSL_CTX_set_psk_use_session_callback(with_shared_keys.get(), offer_key);
    ::SSL_CTX_set_psk_find_session_callback(with_shared_keys.get(), find_key);
    wire = ::BIO_meth_new(BIO_TYPE_SOURCE_SINK, "weft");
    require_tls(wire != nullptr, "make a kind of BIO");
    ::BIO_meth_set_read(wire, pull);
    ::BIO_meth_set_write(wire, push);
    ::BIO_meth_set_ctrl(wire, [](BIO*, int command, long, void*) { return command == BIO_CTRL_FLUSH ? 1L : 0L; });
  }

  static TlsSession& owner_of(BIO* bio) { return *static_cast<TlsSession*>(::BIO_get_data(bio)); }

  static int pull(BIO* bio, char* room, int size) {
    const std::size_t count = owner_of(bio).wire_->pull(std::as_writable_bytes(std::span{room, room + size}));
    BIO_clear_retry_flags(bio);
    if (count == 0) BIO_set_retry_read(bio);
    return count != 0 ? static_cast<int>(count) : -1;
  }

  static int push(BIO* bio, const char* bytes, int size) {
    BIO_clear_retry_flags(bio);
    return owner_of(bio).wire_->push(std::as_bytes(std::span{bytes, bytes + size})) ? size : -1;
  }

  static int find_key(SSL* ssl, const unsigned char* /*identity*/, std::size_t /*size*/, SSL_SESSION** found) {
    constexpr std::array<unsigned char, 2> aes_128_gcm_sha256{0x13, 0x01};
    const SharedKey& key = owner_of(::SSL_get_rbio(ssl)).key_;
    std::unique_ptr<SSL_SESSION, FreeWith<&::SSL_SESSION_free>> session{::SSL_SESSION_new()};
    const auto* bytes = reinterpret_cast<const unsigned char*>(key.data());
    const bool is_made =
        session && ::SSL_SESSION_set1_master_key(session.get(), bytes, key.size()) == 1 &&
        ::SSL_SESSION_set_cipher(session.get(), ::SSL_CIPHER_find(ssl, aes_128_gcm_sha256.data())) == 1 &&
        ::SSL_SESSION_set_protocol_version(session.get(), TLS1_3_VERSION) == 1;
    *found = is_made ? session.release() : nullptr;
    return is_made ? 1 : 0;
  }

  static int offer_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** identity, std::size_t* size,
                       SSL_SESSION** offered) {
    *identity = key_identity.data();
    *size = key_identity.size();
    return find_key(ssl, *identity, *size, offered);
  }

  std::shared_ptr<SSL_CTX> with_shared_keys;
  BIO_METHOD* wire = nullptr;
};

void prepare_tls() { TlsCallbacks::get(); }

NamedKey NamedKey::stretch(std::string_view secret) {
  // Hosts that have never met must come to the same key, so the salt is fixed.
  constexpr std::string_view salt = "Weft's shared secret";
  // The cost only slows guesses down, and nobody guesses 256 random bits.
  constexpr std::string_view random = "random:";
  const bool is_random = secret.starts_with(random) && secret.size() == random.size() + 64 &&
                         secret.find_first_not_of("0123456789abcdef", random.size()) == std::string_view::npos;
  const std::uint64_t cost = is_random ? 2 : 1U << 15U;
  constexpr std::uint64_t block_size = 8, parallelism = 1;
  NamedKey made{};
  const ForkGuard guard;
  require_tls(::EVP_PBE_scrypt(secret.data(), secret.size(), reinterpret_cast<const unsigned char*>(salt.data()),
                               salt.size(), cost, block_size, parallelism, 64 * mib,
                               reinterpret_cast<unsigned char*>(&made), sizeof made) == 1,
              "make a key of the secret with scrypt");
  return made;
}

Certificates::Certificates(const Config& config) {
  prepare_tls();
  const ForkGuard guard;
  context_ = make_tls_context();
  SSL_CTX* context = context_.get();

  PemFile own{"WEFT_CERTIFICATE_FILE", config.certificate_file};
  const std::vector<OwnedCertificate> chain = own.certificates();
  own.require(::SSL_CTX_use_certificate(context, chain.front().get()) == 1, "holds a certificate that cannot be used");
  for (const OwnedCertificate& link : std::span{chain}.subspan(1))
    own.require(SSL_CTX_add1_chain_cert(context, link.get()) == 1, "holds a certificate that cannot be used");

  PemFile key_file{"WEFT_PRIVATE_KEY_FILE", config.private_key_file};
  const auto key = key_file.private_key();
  key_file.require(::X509_check_private_key(chain.front().get(), key.get()) == 1 &&
                       ::SSL_CTX_use_PrivateKey(context, key.get()) == 1,
                   "is not the key of the first certificate in WEFT_CERTIFICATE_FILE");

  PemFile authorities{"WEFT_CA_FILE", config.ca_file};
  X509_STORE* store = ::SSL_CTX_get_cert_store(context);
  for (const OwnedCertificate& authority : authorities.certificates())
    authorities.require(::X509_STORE_add_cert(store, authority.get()) == 1, "holds a certificate that cannot be used");
  // An intermediate authority can then be trusted without all others under its root.
  ::X509_STORE_set_flags(store, X509_V_FLAG_PARTIAL_CHAIN);
  ::ERR_clear_error();
}

TlsSession::TlsSession(Party party, SSL_CTX* context) : ssl_(nullptr) {
  const ForkGuard guard;
  ssl_ = ::SSL_new(context);
  BIO* bio = ssl_ != nullptr ? ::BIO_new(TlsCallbacks::get().wire) : nullptr;
  if (bio == nullptr) ::SSL_free(ssl_);
  require_tls(bio != nullptr, "start a session");
  ::BIO_set_data(bio, this);
  ::BIO_set_init(bio, 1);
  ::SSL_set_bio(ssl_, bio, bio);
  party == Party::connecting ? ::SSL_set_connect_state(ssl_) : ::SSL_set_accept_state(ssl_);
}

TlsSession::TlsSession(Party party, const SharedKey& key, KeyLife life)
    : TlsSession(party, TlsCallbacks::get().with_shared_keys.get()) {
  key_ = key;
  // The system's choice of group may cost ten times as much, and adds nothing to a key that nobody can learn later.
  if (life == KeyLife::fleeting && SSL_set1_groups_list(ssl_, "X25519:P-256:P-384") != 1) ::ERR_clear_error();
  // The listening side has no certificate, so nothing but the key gets its handshake going.
  if (party == Party::listening) ::SSL_set_verify(ssl_, SSL_VERIFY_NONE, nullptr);
}

TlsSession::TlsSession(Party party, const Certificates& certificates)
    : TlsSession(party, certificates.context_.get()) {}

TlsSession::~TlsSession() {
  const ForkGuard guard;
  ::SSL_free(ssl_);
}

bool TlsSession::shake_hands() {
  const ForkGuard guard;
  const int result = ::SSL_do_handshake(ssl_);
  check(result, Errc::connection_refused);
  if (result == 1) ::ERR_clear_error();
  return result == 1;
}

std::size_t TlsSession::read(std::span<std::byte> room) {
  std::size_t count = 0;
  check(::SSL_read_ex(ssl_, room.data(), room.size(), &count), Errc::protocol_error);
  return count;
}

bool TlsSession::has_unread() const noexcept { return ::SSL_pending(ssl_) != 0; }

void TlsSession::write(Bytes bytes) {
  if (++writes_with_this_key_ > writes_per_key && ::SSL_key_update(ssl_, SSL_KEY_UPDATE_NOT_REQUESTED) == 1)
    writes_with_this_key_ = 1;
  std::size_t count = 0;
  if (::SSL_write_ex(ssl_, bytes.data(), bytes.size(), &count) != 1)
    make_error(Errc::protocol_error, "TLS cannot send: ", take_tls_error()).raise();
}

void TlsSession::check(int result, Errc code) const {
  // SSL_get_error would take an error that the host has left in the queue for one of this call's.
  if (result == 1 || (SSL_want_read(ssl_) && BIO_should_read(::SSL_get_rbio(ssl_)))) return;
  const int alert = ERR_GET_REASON(::ERR_peek_last_error()) - SSL_AD_REASON_OFFSET;
  const std::string reason = take_tls_error();
  if (const long verdict = ::SSL_get_verify_result(ssl_); verdict != X509_V_OK) {
    make_error(Errc::connection_refused,
               "the peer's certificate is refused: ", ::X509_verify_cert_error_string(verdict),
               ". It must be valid now, and come from an authority in WEFT_CA_FILE.")
        .raise();
  }
  const bool is_about_certificate = (alert >= SSL_AD_BAD_CERTIFICATE && alert <= SSL_AD_CERTIFICATE_UNKNOWN) ||
                                    alert == SSL_AD_UNKNOWN_CA || alert == SSL_AD_DECRYPT_ERROR;
  if (is_about_certificate && ::SSL_get_certificate(ssl_) != nullptr) {
    make_error(Errc::connection_refused, "the peer refused the certificate in WEFT_CERTIFICATE_FILE: ", reason,
               ". It must be valid now, and come from an authority in the peer's WEFT_CA_FILE.")
        .raise();
  }
  make_error(code, "TLS found that a message was changed on its way, or is not the peer's: ", reason).raise();
}

SharedKey TlsSession::export_key(std::string_view label) const {
  const std::string whole = concat("EXPORTER-Weft ", label);
  SharedKey key{};
  const ForkGuard guard;
  require_tls(::SSL_export_keying_material(ssl_, reinterpret_cast<unsigned char*>(key.data()), key.size(), whole.data(),
                                           whole.size(), nullptr, 0, 0) == 1,
              "export a key");
  return key;
}

std::string TlsSession::peer_subject() const {
  const X509* certificate = ::SSL_get0_peer_certificate(ssl_);
  std::array<char, 256> text{};
  if (certificate != nullptr) ::X509_NAME_oneline(::X509_get_subject_name(certificate), text.data(), text.size());
  return printable(text.data());
}

}  // namespace weft::detail
