// Certificates: who connects, and what is said of a bad one or a bad file.
#include "handshake/raw.hpp"
#include "support/scratch_folder.hpp"
#include "support/setting_refusal.hpp"

#include <gmock/gmock.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

namespace weft::test {
namespace {

/// A key and its certificate. Without an issuer it is an authority.
struct Identity {
  explicit Identity(const char* name, const Identity* issuer = nullptr, long days_left = 1) {
    constexpr long day_s = 24 * 3600;
    X509* made = certificate.get();
    const Identity& signer = issuer != nullptr ? *issuer : *this;
    ::X509_set_version(made, X509_VERSION_3);
    ::X509_gmtime_adj(::X509_getm_notBefore(made), (days_left - 2) * day_s);
    ::X509_gmtime_adj(::X509_getm_notAfter(made), days_left * day_s);
    ::X509_NAME_add_entry_by_txt(::X509_get_subject_name(made), "CN", MBSTRING_ASC,
                                 reinterpret_cast<const unsigned char*>(name), -1, -1, 0);
    ::X509_set_issuer_name(made, ::X509_get_subject_name(signer.certificate.get()));
    ::X509_set_pubkey(made, key.get());
    X509_EXTENSION* kind =
        ::X509V3_EXT_conf_nid(nullptr, nullptr, NID_basic_constraints, issuer != nullptr ? "CA:FALSE" : "CA:TRUE");
    ::X509_add_ext(made, kind, -1);
    ::X509_EXTENSION_free(kind);
    ::X509_sign(made, signer.key.get(), ::EVP_sha256());
  }

  std::shared_ptr<EVP_PKEY> key{EVP_EC_gen("P-256"), ::EVP_PKEY_free};
  std::shared_ptr<X509> certificate{::X509_new(), ::X509_free};
};

class WithCertificates : public ::testing::Test {
 protected:
  std::string save(const std::function<int(BIO*)>& write) {
    const std::string path = folder.path() + '/' + std::to_string(++files_) + ".pem";
    const std::shared_ptr<BIO> file{::BIO_new_file(path.c_str(), "w"), ::BIO_free};
    EXPECT_EQ(write(file.get()), 1);
    return path;
  }
  std::string certificate_of(const Identity& owner) {
    return save([&](BIO* file) { return ::PEM_write_bio_X509(file, owner.certificate.get()); });
  }
  std::string key_of(const Identity& owner, const EVP_CIPHER* cipher = nullptr) {
    std::string passphrase = "passphrase";
    return save([&](BIO* file) {
      return ::PEM_write_bio_PrivateKey(file, owner.key.get(), cipher, nullptr, 0, nullptr, passphrase.data());
    });
  }
  Settings as(const Identity& owner, const std::string& transports = "tcp") {
    return {{"certificate_file", certificate_of(owner)},
            {"private_key_file", key_of(owner)},
            {"ca_file", certificate_of(authority)},
            {"transports", transports}};
  }

  ScratchFolder folder;
  const Identity authority{"ours"};
  const Identity prefill{"prefill", &authority};
  const Identity decode{"decode", &authority};

 private:
  unsigned files_ = 0;
};

TEST_F(WithCertificates, PeersConnectOnEveryLaneAndKnowEachOthersSubject) {
  for (const std::string& lane : all_lanes()) {
    const Server server{as(prefill, lane)};
    EXPECT_TRUE(server.serves(as(decode, lane))) << lane;
    const Side client{as(decode, lane), Mode::threaded};
    const Endpoint peer = must(client.worker.connect(server.listener.address()));
    EXPECT_THAT(peer.explain(), ::testing::HasSubstr("certificate verified: /CN=prefill"));
    EXPECT_THAT(must(server.listener.accept()).explain(), ::testing::HasSubstr("certificate verified: /CN=decode"));
  }
}

TEST_F(WithCertificates, ABadOneOnEitherSideIsRefusedAndBothSaySo) {
  const Identity foreign{"theirs"};
  const Identity namesake{"ours"};
  const std::string tells_its_holder = "the peer refused the certificate in WEFT_CERTIFICATE_FILE";
  for (const auto& [bad, cause] : {std::pair{Identity{"late", &authority, -1}, "certificate has expired"},
                                   {Identity{"early", &authority, 3}, "certificate is not yet valid"},
                                   {Identity{"foreign", &foreign}, "unable to get local issuer certificate"},
                                   {Identity{"forged", &namesake}, "certificate signature failure"},
                                   {foreign, "self-signed certificate"}}) {
    SCOPED_TRACE(cause);
    const std::string tells_the_other = std::string{"the peer's certificate is refused: "} + cause;
    for (const bool is_listeners : {false, true}) {
      const Server server{as(is_listeners ? bad : prefill)};
      const Side client{as(is_listeners ? decode : bad), Mode::threaded};
      EXPECT_TRUE(fails(client.worker.connect(server.listener.address()), Errc::connection_refused,
                        is_listeners ? tells_the_other : tells_its_holder));
      EXPECT_TRUE(server.has_logged(is_listeners ? tells_its_holder : tells_the_other));
      EXPECT_TRUE(server.has_refused(1));
    }
  }
}

TEST_F(WithCertificates, OneIsNoStandInForASecretOrTheOtherWayRound) {
  const Server server{as(prefill)};
  for (const Settings& settings : {Settings{}, Settings{{"allow", "anyone"}}, Settings{{"secret", "ours"}}}) {
    const Side client{settings, Mode::threaded};
    EXPECT_TRUE(fails(client.worker.connect(server.listener.address()), Errc::connection_refused,
                      "the listening side has a certificate"));
  }

  const Side client{{{"secret", "ours"}}, Mode::threaded};
  const RawListener pretender;
  Future<Endpoint> fooled = client.worker.connect(pretender.address());
  RawSocket socket = pretender.accept();
  static_cast<void>(socket.receive());
  socket.send(detail::Terms{.proof = detail::Proof::secret});
  const detail::Certificates certificates{detail::resolve_config(as(prefill), {"tcp"})};
  EXPECT_ANY_THROW(socket.secure(std::make_unique<detail::TlsSession>(detail::Party::listening, certificates)));
  EXPECT_TRUE(fails(fooled, Errc::connection_refused));
}

TEST_F(WithCertificates, EachBadFileIsNamed) {
  const std::string junk = folder.write("junk", "no PEM here\n");
  const std::string cut_short = folder.write("short", "-----BEGIN CERTIFICATE-----\nMIIB\n");
  const std::string absent = folder.path() + "/absent";
  const auto refusal = [&](const std::string& name, const std::string& value) {
    return setting_refusal([&] { const Context context{as(prefill).set(name, value)}; });
  };
  for (const auto& [name, path, cause] : {std::tuple{"WEFT_CERTIFICATE_FILE", absent, "No such file"},
                                          {"WEFT_CERTIFICATE_FILE", junk, "holds no certificate"},
                                          {"WEFT_CERTIFICATE_FILE", cut_short, "damaged certificate"},
                                          {"WEFT_PRIVATE_KEY_FILE", absent, "No such file"},
                                          {"WEFT_PRIVATE_KEY_FILE", junk, "holds no private key"},
                                          {"WEFT_PRIVATE_KEY_FILE", key_of(prefill, ::EVP_aes_128_cbc()), "passphrase"},
                                          {"WEFT_PRIVATE_KEY_FILE", key_of(decode), "is not the key of"},
                                          {"WEFT_CA_FILE", folder.path(), "Is a directory"},
                                          {"WEFT_CA_FILE", key_of(authority), "holds no certificate"},
                                          {"WEFT_CA_FILE", "", "is not set"}}) {
    EXPECT_THAT(refusal(name, path),
                ::testing::AllOf(::testing::StartsWith(name), ::testing::HasSubstr(path), ::testing::HasSubstr(cause)));
  }
  EXPECT_THAT(refusal("secret", "ours"), ::testing::HasSubstr("Keep one"));
}

}  // namespace
}  // namespace weft::test
