// Choosing the proof, and saying what to do where there is none.
#include "transports/connect/authenticator.hpp"

#include "engine/settings/words.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

[[noreturn]] void refuse_stranger() {
  Error{Errc::connection_refused,
        "the two sides are not one user's processes on one host, so they need a secret. Run `weft secret FILE`, copy "
        "the file to both, and set WEFT_SECRET_FILE to it."}
      .raise();
}

[[noreturn]] void refuse_mismatch(Proof connecting, Proof listening) {
  const auto holding = [](Proof proof) {
    return proof == Proof::certificate ? "a certificate" : proof == Proof::secret ? "a secret" : "none";
  };
  const bool is_connectings = connecting > listening;
  const Proof stronger = std::max(connecting, listening);
  make_error(Errc::connection_refused, "the ", is_connectings ? "connecting" : "listening", " side has ",
             holding(stronger), ", and the ", is_connectings ? "listening" : "connecting", " side has ",
             holding(std::min(connecting, listening)),
             stronger == Proof::secret ? ". Copy the secret's file to both, and set WEFT_SECRET_FILE to it."
                                       : ". Give both WEFT_CERTIFICATE_FILE, WEFT_PRIVATE_KEY_FILE and WEFT_CA_FILE.")
      .raise();
}

Proof demanded_by(const Config& config) {
  if (!config.certificate_file.empty()) return Proof::certificate;
  if (!config.secrets.empty()) return Proof::secret;
  return config.allows_anyone ? Proof::none : Proof::user;
}

}  // namespace

Authenticator::Authenticator(const Config& config) : config_(config), demanded_(demanded_by(config)) {
  prepare_tls();
  for (const std::string& secret : config.secrets) secrets_.push_back(NamedKey::stretch(secret));
  if (demanded_ == Proof::certificate) certificates_.emplace(config);
}

Authenticator::Authenticator(const Config& config, std::string_view secret)
    : config_(config), demanded_(Proof::secret) {
  if (trimmed(secret).empty()) Error{Errc::invalid_argument, "connect: the secret is empty"}.raise();
  secrets_.push_back(NamedKey::stretch(trimmed(secret)));
}

Authenticator::Request Authenticator::open() const {
  Request request{{.demanded = demanded_}, nullptr};
  for (const NamedKey& secret : secrets_) request.opening.secrets.at(request.opening.secret_count++) = secret.name;
  if (demanded_ > Proof::user) return request;
  const Result<void> made = attempt([&] { request.box = std::make_unique<local::KeyBox>(config_.shm_directory); });
  if (made) request.opening.box = request.box->name;
  if (!made && demanded_ == Proof::user) made.failure().raise();
  return request;
}

Authenticator::Agreement Authenticator::answer(const Opening& opening) const {
  check_versions(opening.version, wire_version);
  if (opening.demanded > Proof::certificate || opening.secret_count > opening.secrets.size())
    Error{Errc::protocol_error, "the connecting side's first message is malformed"}.raise();
  const Proof proof = std::max(opening.demanded, demanded_);
  if (proof <= Proof::user) {
    if (auto handed = local::hand_key_over(opening.box, config_.shm_directory)) {
      Agreement agreement = agree(Party::listening, {.proof = Proof::user}, handed->key);
      agreement.handed = std::move(handed);
      return agreement;
    }
    if (proof == Proof::user) refuse_stranger();
  } else if (opening.demanded != demanded_) {
    refuse_mismatch(opening.demanded, demanded_);
  }
  if (proof != Proof::secret) return agree(Party::listening, {.proof = proof});

  for (std::uint32_t index = 0; index < opening.secret_count; ++index) {
    const auto secret = std::ranges::find(secrets_, opening.secrets.at(index), &NamedKey::name);
    if (secret != secrets_.end()) return agree(Party::listening, {.proof = proof, .secret_index = index}, secret->key);
  }
  Error{Errc::connection_refused,
        "the connecting side's secret is not the listening side's. Copy one secret's file to both, and set "
        "WEFT_SECRET_FILE to it."}
      .raise();
}

Authenticator::Agreement Authenticator::follow(Request request, const Terms& terms) const {
  check_versions(wire_version, terms.version);
  if (terms.proof == Proof::user && request.box) {
    const auto delivery = request.box->collect();
    if (!delivery || (!delivery->is_from_own_user && demanded_ == Proof::user)) refuse_stranger();
    Agreement agreement = agree(Party::connecting, terms, delivery->key);
    agreement.is_in_this_namespace = delivery->is_from_own_user && delivery->is_from_this_namespace;
    if (!delivery->is_from_own_user) agreement.terms.proof = Proof::none;
    return agreement;
  }
  if (demanded_ == Proof::user) refuse_stranger();
  if (terms.proof != demanded_ || (demanded_ == Proof::secret && terms.secret_index >= secrets_.size()))
    Error{Errc::connection_refused, "the listening side offers another proof than this side asked for"}.raise();
  return agree(Party::connecting, terms, demanded_ == Proof::secret ? secrets_[terms.secret_index].key : SharedKey{});
}

void Authenticator::confirm(const Opening& opening, Agreement& agreement) const {
  const std::optional<local::HandedKey> handed = std::exchange(agreement.handed, std::nullopt);
  if (!handed || handed->went_to_own_user()) return;
  if (std::max(opening.demanded, demanded_) == Proof::user) refuse_stranger();
  agreement.terms.proof = Proof::none;
}

Authenticator::Agreement Authenticator::agree(Party party, Terms terms, const SharedKey& key) const {
  const auto life = terms.proof == Proof::user ? TlsSession::KeyLife::fleeting : TlsSession::KeyLife::lasting;
  return {terms, certificates_ ? std::make_unique<TlsSession>(party, *certificates_)
                               : std::make_unique<TlsSession>(party, key, life)};
}

void check_versions(std::uint32_t connecting, std::uint32_t listening) {
  if (connecting == listening) return;
  make_error(Errc::protocol_error, "the connecting side speaks version ", connecting,
             " of Weft's protocol, and the listening side version ", listening, ". Upgrade the ",
             connecting < listening ? "connecting" : "listening", " side.")
      .raise();
}

std::string describe(Proof proof, const TlsSession& session) {
  if (proof == Proof::certificate) return "certificate verified: " + session.peer_subject();
  if (proof == Proof::secret) return "secret proved";
  return proof == Proof::user ? "the peer is this user's, on this host" : "not authenticated: WEFT_ALLOW is anyone";
}

}  // namespace weft::detail
