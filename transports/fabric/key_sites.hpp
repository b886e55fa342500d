// Where the two ends of a transfer lie, as far as that decides between cards.
#pragma once

#include "transports/api/buffer_site.hpp"
#include "transports/fabric/station.hpp"

namespace weft::detail::fabric {

struct HashOfHandle {
  std::size_t operator()(const Handle& handle) const noexcept { return handle.id() ^ handle.secret; }
};
template <class Value>
using ByHandle =
    std::unordered_map<Handle, Value, HashOfHandle, std::equal_to<>, PoolAllocator<std::pair<const Handle, Value>>>;

class KeySites {
 public:
  KeySites(Stations& stations, const CardPlan& plan) : stations_(stations), plan_(plan), last_(plan.theirs.home) {}

  [[nodiscard]] Site of_local(const Chunk& chunk) const {
    if (plan_.mine.count == 1) return plan_.mine.home;
    if (chunk.location.is_gpu()) return stations_.site_of_gpu(chunk.location.device);
    const Segment& first = *chunk.range.first;
    return site_of_bytes(chunk.region_holding(first.local, first.size), first.local, first.size, host_);
  }
  [[nodiscard]] Site of_local(const Exposure& memory) const {
    if (plan_.mine.count == 1) return plan_.mine.home;
    if (memory.gpu != nullptr) return stations_.site_of_gpu(memory.gpu->device);
    return site_of_bytes(memory.region, memory.data, memory.size, host_);
  }

  /// A key that is new is taken to lie where the last one did. Its owner says so if that is wrong, and lends nothing.
  [[nodiscard]] Site of_remote(const Handle& key) const {
    const auto found = known_.find(key);
    return found != known_.end() ? found->second : last_;
  }
  void learn(const KeyLoan& loan) {
    if (plan_.theirs.count == 1 || loan.refusal != Refusal::none) return;
    last_ = loan.site;
    if (loan.is_lasting == 0 && loan.is_elsewhere == 0) return;
    if (known_.size() >= most_known) known_.clear();
    known_[loan.handle] = loan.site;
  }

 private:
  static constexpr std::size_t most_known = 16 * 1024;

  Stations& stations_;
  const CardPlan& plan_;
  const Site host_ = site_of_host(nullptr);
  Site last_;
  ByHandle<Site> known_;
};

}  // namespace weft::detail::fabric
