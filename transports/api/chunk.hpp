// The unit of bulk work that a lane is given.
#pragma once

#include <algorithm>
#include <numeric>

#include "engine/pages/page_grid.hpp"
#include "transports/api/capabilities.hpp"

namespace weft::detail {

/// Local bytes, and where they belong in the memory behind a key.
struct Segment {
  std::byte* local;
  std::uint64_t offset;
  std::uint64_t size;

  /// Grows by `next` if that follows it on both sides.
  bool try_append(const Segment& next) noexcept {
    if (local + size != next.local || offset + size != next.offset) return false;
    size += next.size;
    return true;
  }
};

/// A run of bytes through a list of segments. It may begin and end inside one.
struct SegmentRange {
  const Segment* first = nullptr;
  std::uint64_t skip = 0;  ///< Bytes at the start of the first segment that are not part of the range.
  std::uint64_t bytes = 0;
  std::size_t count = 0;  ///< Of the segments that the range touches.

  template <class Visit>
  void for_each(Visit visit) const {
    if (count == 0) return;
    const Segment* const last = first + count - 1;
    Segment segment{first->local + skip, first->offset + skip, first->size - skip};
    std::uint64_t left = bytes;
    for (const Segment* at = first; at != last; segment = *++at) {
      visit(segment);
      left -= segment.size;
    }
    segment.size = std::min(segment.size, left);
    visit(segment);
  }
};

/// Both sides hold equally many bytes, which belong together in the order of their loops.
struct GridPair {
  /// A kernel may cut large pieces down to this size.
  static constexpr std::uint64_t least_cut = 512;

  /// The most bytes that are sure to lie in a row on both sides. 0 if a side's pages differ in size.
  [[nodiscard]] std::uint64_t piece_size() const noexcept {
    return local.page_size == 0 || remote.page_size == 0 ? 0 : std::gcd(local.page_size, remote.page_size);
  }

  PageGrid local;
  PageGrid remote;
};

/// A paged transfer as pairs of grids, which a lane with a kernel takes whole. Making a segment of each page would take
/// the processor longer than the GPU takes to move it.
using PagePlan = PoolVector<GridPair>;

/// A segment's remote half, as it crosses the wire.
struct Extent {
  std::uint64_t offset;
  std::uint64_t size;
};

/// The most bytes of an operation that is urgent by its size. A lane does not count so small a chunk as bulk data, or a
/// stream of such operations would hurry itself.
inline constexpr std::size_t small_operation = 16 * kib;

enum class ChunkStatus : std::uint8_t {
  done,
  refused,    ///< The target said no; `Chunk::refusal` says why.
  path_lost,  ///< Nothing of it can still land, so it may be posted again.
  unusable,   ///< Its route does not work for this memory. Frames or staging always do.
  dropped,    ///< It was abandoned, or the lane closed.
  failed,     ///< `Chunk::failure` says why.
};

/// The poster owns a chunk, and lends it to the lane from `Lane::post` until its completion.
struct Chunk : Link<Chunk> {
  /// A lane may keep four bits of its own beside a tally.
  static constexpr std::uint32_t max_tally = (1U << 28U) - 1;

  Direction direction = Direction::write;
  std::uint8_t method = 0;      ///< From the `Route` that it takes.
  bool is_streaming = false;    ///< Part of a transfer that is too large for the cache.
  bool spares_kernels = false;  ///< A running kernel may wait for it, so no kernel may copy it.
  bool spans_regions = false;   ///< Its local bytes may lie in more than one region.
  std::uint32_t path = 0;       ///< A lane that moves it to another path says so here.
  std::uint32_t tally = 0;      ///< Unless 0, it names the put to the peer's sink, if the lane `has_tallies`.
  bool is_repeat = false;       ///< Its bytes have been posted before, and may have landed. It has no tally.
  Handle key;
  SegmentRange range;
  const PagePlan* pages = nullptr;      ///< If set, it replaces `key` and `range`, except for `range.bytes`.
  Location location;                    ///< Of the local bytes.
  const RegionState* shared = nullptr;  ///< The allocated region that holds all local bytes, if one does.
  /// The regions that the caller named, by address. They last while the chunk holds its local bytes.
  std::span<const Ref<RegionState>> regions;

  // Set by the lane.
  Refusal refusal = Refusal::none;
  bool is_abandoned = false;
  bool was_launched = false;        ///< A GPU may have copied it, even if it now waits to be copied again.
  std::uint8_t failover_state = 0;  ///< For a failover lane, which passes the chunk on to another lane.
  std::uint8_t lane_state = 0;      ///< This and `lane_mark` mean what the lane likes.
  std::uint64_t lane_mark = 0;
  Error failure;

  /// One of `regions` that holds these local bytes, or null.
  [[nodiscard]] const RegionState* region_holding(const std::byte* data, std::uint64_t size) const noexcept {
    // Regions may overlap, so an earlier one may hold them.
    for (auto at = std::ranges::upper_bound(regions, data, std::less<>{}, &RegionState::data); at != regions.begin();) {
      const RegionState& region = **--at;
      if (fits(static_cast<std::uint64_t>(data - region.data()), size, region.size())) return &region;
    }
    return nullptr;
  }
};

}  // namespace weft::detail
