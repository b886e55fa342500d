// The application's memory, as a card knows it. Any thread may call.
//
// A region is registered once on a card, with no rights for peers, and stays so until the region is gone. Peers reach
// it through a `KeyExport`, which lasts as long as their key does. That consists of memory windows on the region's
// registration or, where there can be none, of a registration of its own.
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

/// The rkeys of one Weft key on one card. Whoever has published them keeps a reference for as long as the peer may have
/// them cached, so that the windows are not bound to other memory meanwhile.
class KeyExport final : public Counted, MemoryAttachment {
 public:
  struct Place {
    Card& card;
    const PathRecord& path;
    bool has_atomics;
  };
  /// Finds the export of the pinned key on that card, or makes it.
  static KeyExport& of(const KeyTable::Pin& pin, const Place& place, RdmaMetrics& metrics);
  ~KeyExport() override;

  [[nodiscard]] const Error& failure() const noexcept { return failure_; }
  /// The `rail` of each range is left for the caller to fill in.
  [[nodiscard]] std::span<const RkeyRange> ranges() const noexcept { return ranges_; }

 private:
  struct Window {
    Owned<ibv_mw> window;
    ibv_mr* region;
  };
  explicit KeyExport(Card& card) : MemoryAttachment(&card), card_(card.shared_from_this()) {}
  void open(const Exposure& memory, const Place& place, RdmaMetrics& metrics);
  void close() noexcept;
  void end() noexcept override;

  std::shared_ptr<Card> card_;
  Ref<RegisteredRegion> region_;
  PoolVector<Window> windows_;
  PoolVector<Registration> registrations_;
  PoolVector<RkeyRange> ranges_;
  Error failure_;
};

/// The card's own writes may overtake each other. Nothing here counts on their order, and some hosts are much slower
/// when it is kept.
inline constexpr unsigned relaxed_ordering = IBV_ACCESS_RELAXED_ORDERING;

}  // namespace weft::detail::verbs
