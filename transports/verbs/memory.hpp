// The application's memory, as a card knows it. Any thread may call.
//
// A region is registered once on a card, with no rights for peers, and stays so until the region is gone. Peers reach
// it through a `KeyExport`, which lasts as long as their key does. That consists of memory windows on the region's
// registration, one for each path of each peer that has shown the key. Where there can be none, it is a registration of
// its own, at an address that only those peers are told.
#pragma once

#include <weft/metrics.hpp>

#include "engine/memory/region_state.hpp"
#include "transports/verbs/card.hpp"

namespace weft::detail::verbs {

class RegisteredRegion final : public Counted, MemoryAttachment {
 public:
  /// Finds the registration of `region` on `card`, or makes it.
  static RegisteredRegion& of(const RegionState& region, Card& card, RdmaMetrics& metrics);

  /// Why the card cannot reach it, or empty.
  [[nodiscard]] const Error& failure() const noexcept { return failure_; }
  /// The registration that holds `data`. Cuts `size` down to what lies in it.
  const Registration& find(const std::byte* data, std::uint64_t& size) const noexcept {
    const auto offset = static_cast<std::uint64_t>(data - data_);
    if (parts_.size() == 1) return parts_.front();
    size = std::min(size, part_size_ - offset % part_size_);
    return parts_[offset / part_size_];
  }

 private:
  RegisteredRegion(const RegionState& region, Card& card, RdmaMetrics& metrics);
  void end() noexcept override {
    if (!card_->is_inherited()) release();
  }

  std::shared_ptr<Card> card_;
  const std::byte* data_;
  std::uint64_t part_size_;
  PoolVector<Registration> parts_;
  Error failure_;
};

/// The ways into the memory behind one key, on one card. It ends with the key, so it is used under a pin.
class KeyExport final : MemoryAttachment, public Pooled {
 public:
  /// Finds the export of the pinned key on that card, or makes it.
  static KeyExport& of(const KeyTable::Pin& pin, Card& card, bool has_atomics, RdmaMetrics& metrics);

  /// How many windows open it to one path. 0 if it can have none.
  [[nodiscard]] std::size_t window_count() const noexcept { return parts_.size(); }
  /// Appends those to `windows`, or none of them.
  Gate::Outcome open_windows(Gate& gate, const QpId& qp, PoolVector<std::unique_ptr<Window>>& windows);
  /// Makes its own registration, unless it has one. The `qp` of each range is left for the caller to fill in.
  Result<std::span<const RkeyRange>> registered(RdmaMetrics& metrics);

 private:
  KeyExport(const Exposure& memory, Card& card, bool has_atomics, RdmaMetrics& metrics);
  ~KeyExport() { card_->windows().close(windows_); }
  void end() noexcept override {
    if (!card_->is_inherited()) delete this;
  }
  void register_for_peers(RdmaMetrics& metrics);

  const Exposure& memory_;
  std::shared_ptr<Card> card_;
  unsigned rights_;
  Ref<RegisteredRegion> region_;
  PoolVector<ibv_mw_bind_info> parts_;
  KeyWindows windows_;
  std::once_flag registering_;
  PoolVector<Registration> registrations_;
  PoolVector<RkeyRange> ranges_;
  Error failure_;
};

/// The card's own writes may overtake each other. Nothing here counts on their order, and some hosts are much slower
/// when it is kept.
inline constexpr unsigned relaxed_ordering = IBV_ACCESS_RELAXED_ORDERING;

}  // namespace weft::detail::verbs
