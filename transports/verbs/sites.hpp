// Where host buffers lie, and which rails are in use for each site.
#pragma once

#include "engine/memory/region_state.hpp"
#include "transports/api/capabilities.hpp"
#include "transports/topology/site.hpp"

namespace weft::detail::verbs {

/// Asking the kernel takes a system call, so a region keeps the answer.
class RegionSite final : MemoryAttachment, public Pooled {
 public:
  static Site of(const RegionState& region) {
    if (const MemoryAttachment* known = region.attachments().find(&tag))
      return static_cast<const RegionSite*>(known)->site_;
    // One that spans nodes is equally near to all cards.
    const Site first = site_of_host(region.data());
    const Site site = first == site_of_host(region.data() + region.size() - 1) ? first : Site{};
    region.attachments().add(*new RegionSite{site});
    return site;
  }

 private:
  static constexpr char tag = 0;

  explicit RegionSite(Site site) noexcept : MemoryAttachment(&tag), site_(site) {}
  ~RegionSite() = default;
  void end() noexcept override { delete this; }

  Site site_;
};

/// Of host memory, whose `region` is null if it is bare. A small bare buffer is not worth asking about, and counts as
/// lying at the worker's `home`.
inline Site site_of_bytes(const RegionState* region, const std::byte* data, std::uint64_t size, Site home) {
  if (region != nullptr) return RegionSite::of(*region);
  return size >= 256 * kib ? site_of_host(data) : home;
}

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
