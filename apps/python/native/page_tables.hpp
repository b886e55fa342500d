// Page tables and chosen pages, as Python holds them.
#pragma once

#include <variant>

#include "memory.hpp"

namespace weft::python {

/// The memory behind a local table.
using Memories = std::vector<std::shared_ptr<Memory>>;

/// `weft.PageTable` and `weft.RemotePageTable`
template <class SliceType>
struct PyPageTable {
  /// Kept, since a choice looks at them.
  [[nodiscard]] const std::vector<Dimension>& dimensions() const {
    if (known_dimensions.empty()) known_dimensions = table.dimensions();
    return known_dimensions;
  }

  BasicPageTable<SliceType> table{};
  std::shared_ptr<Memories> memories = std::make_shared<Memories>();
  mutable std::vector<Dimension> known_dimensions{};
};

/// Chosen pages, which any thread may hold.
template <class SliceType>
struct Chosen {
  struct Part {
    std::string dimension;
    std::variant<IndexArray, IndexRange> indices;
  };
  using Parts = std::vector<Part>;

  /// It lasts as long as this does.
  [[nodiscard]] BasicPages<SliceType> pages() const {
    if (const IndexArray* numbers = std::get_if<IndexArray>(&which)) return table[*numbers];
    std::vector<PageChoice> choices;
    choices.reserve(std::get<Parts>(which).size());
    for (const Part& part : std::get<Parts>(which))
      std::visit([&](const auto& indices) { choices.emplace_back(part.dimension, indices); }, part.indices);
    return table.select(choices);
  }

  BasicPageTable<SliceType> table;
  std::variant<IndexArray, Parts> which;  ///< By page number, or by dimension.
  std::size_t count = 0;
};

/// `weft.Pages` and `weft.RemotePages`
template <class SliceType>
struct PyPages {
  std::shared_ptr<const Chosen<SliceType>> chosen;
  std::shared_ptr<const Memories> memories;
};

/// `table[indices]`
template <class SliceType>
PyPages<SliceType> choose_by_number(const PyPageTable<SliceType>& table, nb::handle indices);
/// `table.select(**choices)`
template <class SliceType>
PyPages<SliceType> choose_by_dimension(const PyPageTable<SliceType>& table, const nb::kwargs& choices);
/// `context.page_table(tensors, dims, access)`
PyPageTable<Slice> table_of_tensors(const std::shared_ptr<Context>& context, nb::handle tensors, nb::handle names,
                                    std::optional<Access> access);

void bind_pages(nb::module_& module);
void bind_page_tables(nb::module_& module);

}  // namespace weft::python
