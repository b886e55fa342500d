// Finding what two releases have in common.
#include "transports/connect/terms.hpp"

#include <algorithm>

#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

std::string versions_text(Versions versions) {
  return versions.oldest == versions.newest ? concat("version ", versions.newest)
                                            : concat("versions ", versions.oldest, " to ", versions.newest);
}

}  // namespace

Terms agree(Versions connecting, std::uint64_t connecting_features, Versions listening,
            std::uint64_t listening_features) {
  const std::uint32_t version = std::min(connecting.newest, listening.newest);
  if (version < std::max(connecting.oldest, listening.oldest)) {
    make_error(Errc::protocol_error, "the connecting side speaks ", versions_text(connecting),
               " of Weft's protocol, and the listening side ", versions_text(listening), ". Upgrade the ",
               connecting.newest < listening.newest ? "connecting" : "listening", " side.")
        .raise();
  }
  return {version, connecting_features & listening_features};
}

}  // namespace weft::detail
