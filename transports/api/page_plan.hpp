// A paged transfer as pairs of grids, which a lane with a kernel takes whole. Making a segment of each page would take
// the processor longer than the GPU takes to move it.
#pragma once

#include <numeric>

#include "engine/pages/page_grid.hpp"

namespace weft::detail {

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

using PagePlan = PoolVector<GridPair>;

}  // namespace weft::detail
