// Keyed digests, by OpenSSL's libcrypto. This is all the cryptography that Weft has.
#pragma once

#include <array>
#include <cstddef>
#include <span>

namespace weft::detail {

using Digest = std::array<std::byte, 32>;

/// False in a build without libcrypto, which takes no secret and so has no use for the rest.
bool has_libcrypto() noexcept;
/// HMAC-SHA-256. Throws if libcrypto fails.
Digest hmac(const Digest& key, std::span<const std::byte> message);
/// Takes the same time wherever the two differ.
bool are_equal(const Digest& left, const Digest& right) noexcept;

}  // namespace weft::detail
