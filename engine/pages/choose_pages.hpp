// From a caller's choice of pages to a grid, with each index checked against its own dimension.
#pragma once

#include "engine/pages/page_grid.hpp"

namespace weft::detail {

/// Lists that repeat indices can name more bytes than any memory holds.
inline constexpr std::uint64_t most_paged_bytes = std::uint64_t{1} << 46U;

/// `Pages` or `RemotePages`.
struct ChosenPages {
  template <class SliceType>
  explicit ChosenPages(const BasicPages<SliceType>& pages) noexcept
      : side(std::same_as<SliceType, Slice> ? "local" : "remote"),
        table(pages.table != nullptr ? Internals::state(*pages.table) : nullptr),
        numbers(pages.indices),
        choices(pages.detail_choices) {}

  const char* side;
  std::shared_ptr<const TableState> table;  ///< Null if it is empty.
  const Indices& numbers;
  const Choices& choices;
};

/// Fills a new grid. After `select` it has an axis for each dimension, in the table's order. `reader` is where the
/// memory lies whose GPU may read the indices. An error's message is a sentence that names the culprit.
Error choose_pages(ChosenPages pages, Location reader, PageGrid& grid);

}  // namespace weft::detail
