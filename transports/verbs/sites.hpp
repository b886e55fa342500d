// Which rails are in use for each site.
#pragma once

#include "transports/api/buffer_site.hpp"
#include "transports/api/capabilities.hpp"

namespace weft::detail::verbs {

/// More sites than any machine has. A peer may name any, so those beyond this are not told apart.
inline constexpr std::size_t most_sites = 256;

class RailsBySite {
 public:
  [[nodiscard]] RailSet at(Site site) const noexcept {
    const auto found = std::ranges::find(entries_, site, &Entry::site);
    if (found != entries_.end()) return found->rails;
    return entries_.size() < most_sites ? 0 : all_rails;
  }

  /// Says whether `at` has changed.
  bool add(Site site, std::size_t rail) {
    if ((at(site) & rail_bit(rail)) != 0) return false;
    const auto found = std::ranges::find(entries_, site, &Entry::site);
    (found != entries_.end() ? *found : entries_.emplace_back(Entry{site, 0})).rails |= rail_bit(rail);
    return true;
  }

 private:
  struct Entry {
    Site site;
    RailSet rails;
  };
  std::vector<Entry> entries_;
};

}  // namespace weft::detail::verbs
