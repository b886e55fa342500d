// Matching the loops of two grids by name, making pages as large as both layouts allow, and stepping through them.
#include "engine/pages/page_grid.hpp"

#include <algorithm>

#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

using GridAxes = decltype(PageGrid::axes);

bool extends_page(const PageGrid::Axis& axis, const PageGrid& grid) noexcept {
  return axis.is_even() && axis.stride == grid.page_size;
}

/// A cache that is a list of layers pairs up with one that holds its layers in a single tensor.
void name_tensors_layers(GridAxes& axes, const GridAxes& other) {
  constexpr std::string_view layer = "layer";
  const auto tensors = std::ranges::find(axes, tensor_dimension, &PageGrid::Axis::name);
  const auto layers = std::ranges::find(other, layer, &PageGrid::Axis::name);
  if (tensors != axes.end() && layers != other.end() && tensors->count == layers->count &&
      std::ranges::count(axes, layer, &PageGrid::Axis::name) == 0) {
    tensors->name = layer;
  }
}

/// Moves the axes that both sides have, with equal counts, to the front of both in one order. Says how many there are.
std::size_t bring_pairs_forward(GridAxes& local, GridAxes& remote) {
  const auto twin_of = [&](const PageGrid::Axis& axis, std::size_t from) {
    return std::find_if(remote.begin() + static_cast<std::ptrdiff_t>(from), remote.end(), [&](const auto& other) {
      return !axis.name.empty() && other.name == axis.name && other.count == axis.count;
    });
  };
  // Tensors go outermost and short strides innermost, which keeps neighbours in memory together.
  const auto depth = [](const PageGrid::Axis& axis) { return std::pair{!axis.picks_start, ~axis.stride}; };
  for (std::size_t pairs = 0;; ++pairs) {
    const auto front = static_cast<std::ptrdiff_t>(pairs);
    auto next = local.end();
    for (auto axis = local.begin() + front; axis != local.end(); ++axis) {
      if (twin_of(*axis, pairs) != remote.end() && (next == local.end() || depth(*axis) < depth(*next))) next = axis;
    }
    if (next == local.end()) return pairs;
    const auto twin = twin_of(*next, pairs);
    std::rotate(remote.begin() + front, twin, twin + 1);
    std::rotate(local.begin() + front, next, next + 1);
  }
}

/// The axes without a twin move as one run of bytes, which is right only if both sides nest them alike.
Error check_order(std::span<const PageGrid::Axis> local, std::span<const PageGrid::Axis> remote) {
  const PageGrid::Axis* outer = nullptr;
  for (const PageGrid::Axis& axis : local) {
    const auto same = std::ranges::find(remote, axis.name, &PageGrid::Axis::name);
    if (axis.name.empty() || same == remote.end() || axis.count == 1 || same->count == 1) continue;
    if (outer != nullptr && &*same < outer) {
      return make_error(Errc::invalid_argument, "the local table lists \"", outer->name, "\" before \"", axis.name,
                        "\", and the remote table after it. The sides choose different numbers of them, so list them "
                        "in one order.");
    }
    outer = &*same;
  }
  return {};
}

}  // namespace

std::uint64_t PageGrid::page_count() const noexcept {
  std::uint64_t count = 1;
  for (const Axis& axis : axes) count *= axis.count;
  return count;
}

void PageGrid::simplify() {
  // The page stands for one more loop, with a stride of one byte, inside all the others.
  for (std::size_t index = axes.size(); index-- != 0;) {
    Axis& axis = axes[index];
    Axis* inner = index + 1 < axes.size() ? &axes[index + 1] : nullptr;
    if (axis.count == 1) {
      if (!axis.indices.words().empty()) offset += axis.indices.words()[0] * axis.stride;
    } else if (inner == nullptr && extends_page(axis, *this)) {
      page_size *= axis.count;
    } else if (inner != nullptr && axis.is_even() && inner->is_even() && axis.stride == inner->stride * inner->count) {
      inner->count *= axis.count;
    } else {
      continue;
    }
    axes.erase(axes.begin() + static_cast<std::ptrdiff_t>(index));
  }
}

Error pair_up(PageGrid& local, PageGrid& remote) {
  name_tensors_layers(local.axes, remote.axes);
  name_tensors_layers(remote.axes, local.axes);
  const std::size_t pairs = bring_pairs_forward(local.axes, remote.axes);
  if (Error error = check_order({local.axes.data() + pairs, local.axes.size() - pairs},
                                {remote.axes.data() + pairs, remote.axes.size() - pairs})) {
    return error;
  }
  // Heads that lie side by side in both caches make one page, even where the blocks around them differ in size.
  for (std::size_t index = pairs; index-- != 0 && local.page_size == remote.page_size;) {
    if (!extends_page(local.axes[index], local) || !extends_page(remote.axes[index], remote)) continue;
    for (PageGrid* grid : {&local, &remote}) grid->page_size *= std::exchange(grid->axes[index].count, 1);
  }
  // Where the sides split their layers into tensors differently, the tensors still go outermost.
  const auto has_unpaired_tensors = [&](const PageGrid& grid) {
    return std::any_of(grid.axes.begin() + static_cast<std::ptrdiff_t>(pairs), grid.axes.end(),
                       [](const PageGrid::Axis& axis) { return axis.picks_start && axis.count > 1; });
  };
  if (local.page_size == remote.page_size && (has_unpaired_tensors(local) || has_unpaired_tensors(remote))) {
    for (GridAxes* axes : {&local.axes, &remote.axes})
      std::rotate(axes->begin(), axes->begin() + static_cast<std::ptrdiff_t>(pairs), axes->end());
  }
  local.simplify();
  remote.simplify();
  return {};
}

void GridCursor::join_following_pages(GridCursor& other) noexcept {
  const std::uint64_t size = grid_->page_size;
  const auto lists_packed_pages = [&](const GridCursor& side) {
    return side.row_.indices != nullptr && !side.row_.picks_start && side.row_.stride == size &&
           side.grid_->page_size == size;
  };
  if (page_.size != other.page_.size || !lists_packed_pages(*this) || !lists_packed_pages(other)) return;
  const std::uint32_t *const mine = row_.indices + step_, *const theirs = other.row_.indices + other.step_;
  const std::uint64_t most = std::min(row_.count - step_, other.row_.count - other.step_);
  std::uint64_t pages = 1;
  while (pages != most && mine[pages] == mine[0] + pages && theirs[pages] == theirs[0] + pages) ++pages;
  for (GridCursor* side : {this, &other}) {
    side->step_ += pages - 1;
    side->page_.size += (pages - 1) * size;
  }
}

void GridCursor::next_row() noexcept {
  for (std::size_t index = std::max<std::size_t>(grid_->axes.size(), 1) - 1; index-- != 0;) {
    if (++outer_steps_[index] != grid_->axes[index].count) break;
    outer_steps_[index] = 0;
  }
  find_row();
}

void GridCursor::find_row() noexcept {
  row_ = {.offset = grid_->offset};
  step_ = 0;
  for (std::size_t index = 0; index < grid_->axes.size(); ++index) {
    const PageGrid::Axis& axis = grid_->axes[index];
    const std::uint32_t* indices = axis.indices.words().data();
    const std::uint64_t step = outer_steps_[index];
    if (index + 1 == grid_->axes.size()) {
      row_ = {axis.count, axis.stride, indices, axis.picks_start, row_.start, row_.offset};
    } else if (axis.picks_start) {
      row_.start = step;
    } else {
      row_.offset += (indices != nullptr ? indices[step] : step) * axis.stride;
    }
  }
  find_page();
}

}  // namespace weft::detail
