// The only file that sees OpenSSL.
#include "engine/support/hmac.hpp"

#ifdef WEFT_HAS_LIBCRYPTO
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#endif

#include "engine/support/text.hpp"

namespace weft::detail {

#ifdef WEFT_HAS_LIBCRYPTO

bool has_libcrypto() noexcept { return true; }

Digest hmac(const Digest& key, std::span<const std::byte> message) {
  Digest digest{};
  if (::HMAC(::EVP_sha256(), key.data(), static_cast<int>(key.size()),
             reinterpret_cast<const unsigned char*>(message.data()), message.size(),
             reinterpret_cast<unsigned char*>(digest.data()), nullptr) == nullptr) {
    make_error(Errc::out_of_resources, "OpenSSL's libcrypto cannot compute an HMAC-SHA-256").raise();
  }
  return digest;
}

bool are_equal(const Digest& left, const Digest& right) noexcept {
  return ::CRYPTO_memcmp(left.data(), right.data(), left.size()) == 0;
}

#else

bool has_libcrypto() noexcept { return false; }

Digest hmac(const Digest& /*key*/, std::span<const std::byte> /*message*/) {
  make_error(Errc::invalid_setting, "this Weft was built without OpenSSL's libcrypto").raise();
}

bool are_equal(const Digest& /*left*/, const Digest& /*right*/) noexcept { return false; }

#endif

}  // namespace weft::detail
