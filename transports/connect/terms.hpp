// The version and the features that two sides agree on, so that a fleet can be upgraded one host at a time.
//
// An addition that a peer can do without is a feature: it gets the next bit, and is used only if both sides have it.
// A mere hint needs no bit, if it lies in a byte that older peers zero and ignore.
// Any other change raises `newest`, and raises `oldest` too unless the release goes on speaking the older versions.
#pragma once

#include <cstdint>

namespace weft::detail {

enum class Feature : std::uint64_t {
  secret = 1U << 0U,  ///< Has a shared secret, and proves it.
  baton = 1U << 1U,   ///< On shm, looks for frames in the baton too.
};

struct Versions {
  std::uint32_t newest = 2;
  std::uint32_t oldest = 2;
};

struct Terms {
  std::uint32_t version = Versions{}.newest;
  std::uint64_t features = 0;

  [[nodiscard]] bool has(Feature feature) const noexcept {
    return (features & static_cast<std::uint64_t>(feature)) != 0;
  }
};

/// The newest version that both speak, and the features that both have. Throws `Errc::protocol_error` if there is no
/// such version.
Terms agree(Versions connecting, std::uint64_t connecting_features, Versions listening,
            std::uint64_t listening_features);

}  // namespace weft::detail
