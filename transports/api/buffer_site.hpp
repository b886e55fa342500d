// Where buffers lie, for the lanes that choose their cards by that.
#pragma once

#include "engine/memory/region_state.hpp"
#include "transports/topology/site.hpp"

namespace weft::detail {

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

}  // namespace weft::detail
