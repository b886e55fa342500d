// Chosen pages that have been checked, as nested loops. A grid takes memory and time for each index, not for each page:
// one list of blocks serves all layers.
#pragma once

#include <boost/container/static_vector.hpp>

#include "engine/pages/index_list.hpp"
#include "engine/pages/table_state.hpp"

namespace weft::detail {

struct PageGrid {
  /// Bytes of one of the grid's regions.
  struct Place {
    std::uint32_t region = 0;
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
  };
  /// One loop. Each step picks the next of the grid's starts, or else adds an index times the stride.
  struct Axis {
    std::string_view name;
    std::uint64_t count = 0;
    std::uint64_t stride = 0;
    bool picks_start = false;
    IndexList indices{};  ///< Empty if they count up from 0.

    [[nodiscard]] bool is_even() const noexcept { return !picks_start && indices.words().empty(); }
  };

  [[nodiscard]] std::uint64_t page_count() const noexcept;
  /// Joins loops that step evenly, and takes those that step through adjacent bytes into the page.
  void simplify();

  std::shared_ptr<const TableState> table;  ///< Keeps the regions and the names alive.
  PoolVector<Counted*> regions;             ///< Those that hold a chosen page.
  /// Where each chosen tensor begins. Pages that follow no pattern are each a start, with a size, on a single axis.
  PoolVector<Place> starts;
  boost::container::static_vector<Axis, Choices::capacity> axes;  ///< Outermost first.
  std::uint64_t offset = 0;                                       ///< Added to every start.
  std::uint64_t page_size = 0;                                    ///< 0 if the starts differ in size.
  std::uint64_t bytes = 0;
};

/// Orders and simplifies the loops of a transfer's two sides, so that walking both yields the bytes that belong
/// together. The sides hold equally many bytes.
Error pair_up(PageGrid& local, PageGrid& remote);

/// Walks through the bytes of a grid that is not empty.
class GridCursor {
 public:
  explicit GridCursor(const PageGrid& grid) noexcept : grid_(&grid) { find_row(); }

  /// What is left of the present page.
  [[nodiscard]] const PageGrid::Place& page() const noexcept { return page_; }
  /// After the last page it starts over.
  void advance(std::uint64_t bytes) noexcept {
    page_.offset += bytes;
    page_.size -= bytes;
    if (page_.size != 0) return;
    if (++step_ == row_.count) return next_row();
    find_page();
  }
  /// Lengthens the present pages of both cursors by the listed pages that follow them in memory on both sides.
  void join_following_pages(GridCursor& other) noexcept;

 private:
  /// The innermost loop.
  struct Row {
    std::uint64_t count = 1;
    std::uint64_t stride = 0;
    const std::uint32_t* indices = nullptr;
    bool picks_start = false;
    std::uint64_t start = 0;
    std::uint64_t offset = 0;
  };

  void next_row() noexcept;
  void find_row() noexcept;
  void find_page() noexcept {
    page_ = grid_->starts[row_.picks_start ? step_ : row_.start];
    page_.offset += row_.offset + (row_.indices != nullptr ? row_.indices[step_] : step_) * row_.stride;
    if (grid_->page_size != 0) page_.size = grid_->page_size;
  }

  const PageGrid* grid_;
  std::array<std::uint64_t, Choices::capacity> outer_steps_{};
  Row row_;
  std::uint64_t step_ = 0;
  PageGrid::Place page_;
};

}  // namespace weft::detail
