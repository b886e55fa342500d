// Binds the ways to describe a page table, local and remote alike: as runs, by dimensions, or from tensors.
#include "page_tables.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

namespace weft::python {
namespace {

template <class Side>
using SliceOf = decltype(Side::slice);
template <class Side>
using TableOf = PyPageTable<SliceOf<Side>>;

template <class Side>
void keep_memory(TableOf<Side>& table, const Side& memory) {
  if constexpr (std::is_same_v<Side, PySlice>) {
    if (table.memories->empty() || table.memories->back() != memory.memory) table.memories->push_back(memory.memory);
  }
  table.known_dimensions.clear();
}

template <class Side>
void add_run(TableOf<Side>& self, const Side& memory, std::size_t page_size, std::optional<std::size_t> given_stride,
             std::optional<std::size_t> count) {
  const std::size_t size = memory.get().size();
  const std::size_t stride = given_stride.value_or(page_size);
  const std::size_t most = size < page_size ? 0 : (size - page_size) / std::max<std::size_t>(stride, 1) + 1;
  self.table.add(memory.get(), page_size, stride, count.value_or(most));
  keep_memory(self, memory);
}

template <class Side>
void add_at_offsets(TableOf<Side>& self, const Side& memory, nb::handle page_sizes, nb::handle given_offsets) {
  const std::vector<std::int64_t> offsets = indices_of(given_offsets), sizes = indices_of(page_sizes);
  if (sizes.size() != 1 && sizes.size() != offsets.size()) {
    refuse(Errc::length_mismatch, "there are " + std::to_string(offsets.size()) + " offsets, but " +
                                      std::to_string(sizes.size()) + " page sizes");
  }
  const auto size_at = [&](std::size_t at) { return static_cast<std::size_t>(sizes[sizes.size() == 1 ? 0 : at]); };
  // All are checked first, so that a refusal leaves the table as it was.
  for (std::size_t at = 0; at < offsets.size(); ++at) {
    if (memory.part(static_cast<std::size_t>(offsets[at]), size_at(at)).get().size() == 0)
      refuse(Errc::invalid_argument, "the page at position " + std::to_string(at) + " has 0 bytes");
  }
  for (std::size_t at = 0; at < offsets.size(); ++at)
    self.table.add(memory.part(static_cast<std::size_t>(offsets[at]), size_at(at)).get(), size_at(at), size_at(at), 1);
  keep_memory(self, memory);
}

template <class Side>
void add_pages(TableOf<Side>& self, const Side& memory, nb::handle page_size, std::optional<std::size_t> stride,
               std::optional<std::size_t> count, nb::handle offsets) {
  if (!offsets.is_none() && !stride && !count) return add_at_offsets(self, memory, page_size, offsets);
  std::size_t size = 0;
  if (!offsets.is_none() || !nb::try_cast(page_size, size))
    throw nb::type_error("add takes offsets, or else one page size with a stride and a count");
  add_run(self, memory, size, stride, count);
}

std::vector<Dimension> dimensions_from(nb::handle given) {
  constexpr const char* form = "dims maps each name to a size, or to a pair of a size and a stride in bytes";
  if (!nb::hasattr(given, "items")) throw nb::type_error(form);
  std::vector<Dimension> dimensions;
  for (const nb::handle item : given.attr("items")()) {
    Dimension& dimension = dimensions.emplace_back();
    const nb::object extent = item[1];
    const bool is_pair = PySequence_Check(extent.ptr()) != 0 && nb::len(extent) == 2;
    if (!nb::try_cast(item[0], dimension.name) ||
        !nb::try_cast(is_pair ? nb::object{extent[0]} : extent, dimension.size) ||
        (is_pair && !nb::try_cast(extent[1], dimension.stride))) {
      throw nb::type_error(form);
    }
  }
  return dimensions;
}

template <class Side>
void make_table(TableOf<Side>* self, nb::handle memory, std::size_t page_size, std::optional<std::size_t> stride,
                std::optional<std::size_t> count, nb::handle dimensions) {
  if (!dimensions.is_none() && (stride || count))
    throw nb::type_error("a table has dims, or else a stride and a count");
  TableOf<Side> table;
  std::vector<SliceOf<Side>> tensors;
  const bool is_one = nb::isinstance<PySlice>(memory) || nb::isinstance<PyRemoteSlice>(memory);
  const nb::object parts = is_one ? nb::make_tuple(memory) : nb::borrow(memory);
  for (const nb::handle part : parts) {
    if (!nb::isinstance<Side>(part)) {
      throw nb::type_error(std::is_same_v<Side, PySlice>
                               ? "a PageTable is made of regions or their slices. Register the memory first, or give "
                                 "the tensors to Context.page_table."
                               : "a RemotePageTable is made of remote regions or their slices. Import the key first.");
    }
    const auto& side = nb::cast<const Side&>(part);
    if (dimensions.is_none()) {
      add_run(table, side, page_size, stride, count);
    } else {
      tensors.push_back(side.get());
      keep_memory(table, side);
    }
  }
  if (!dimensions.is_none()) table.table = {tensors, dimensions_from(dimensions), page_size};
  std::construct_at(self, std::move(table));
}

/// What the named axes of a tensor make of it.
struct TensorLayout {
  TensorLayout(const Borrowed& tensor, const std::vector<std::string>& names) : page_size(tensor.item_size()) {
    const std::vector<std::int64_t> shape = tensor.shape(), strides = tensor.strides();
    if (names.size() > shape.size()) {
      refuse(Errc::invalid_argument, "dims has " + std::to_string(names.size()) + " names, for a tensor of " +
                                         std::to_string(shape.size()) + " axes");
    }
    if (tensor.size == 0)
      refuse(Errc::invalid_argument, "a tensor of the table is empty, and so has no pages. Leave it out.");
    for (std::size_t axis = shape.size(); axis-- != 0;) {
      const auto size = static_cast<std::size_t>(shape[axis]);
      if (size > 1 && strides[axis] <= 0)
        refuse(Errc::invalid_argument, "axis " + std::to_string(axis) + " of a tensor is reversed or broadcast");
      const std::size_t stride = size > 1 ? static_cast<std::size_t>(strides[axis]) : page_size;
      if (axis < names.size()) {
        dimensions.insert(dimensions.begin(), {names[axis], size, stride});
      } else if (stride == page_size) {
        page_size *= size;
      } else {
        refuse(Errc::invalid_argument, "the axes without a name make a page, so they must be contiguous, and axis " +
                                           std::to_string(axis) + " is not. Give it a name in dims.");
      }
    }
  }

  bool operator==(const TensorLayout& other) const {
    const auto are_alike = [](const Dimension& a, const Dimension& b) {
      return a.size == b.size && a.stride == b.stride;
    };
    return page_size == other.page_size && std::ranges::equal(dimensions, other.dimensions, are_alike);
  }

  std::vector<Dimension> dimensions;
  std::size_t page_size;
};

template <class Side>
auto bind_table(nb::module_& module, const char* name) {
  using Table = TableOf<Side>;
  nb::class_<Table> table{module, name};
  table
      .def("__init__", make_table<Side>, "memory"_a, "page_size"_a, nb::kw_only(), "stride"_a = nb::none(),
           "count"_a = nb::none(), "dims"_a = nb::none())
      .def("add", add_pages<Side>, "memory"_a, "page_size"_a, nb::kw_only(), "stride"_a = nb::none(),
           "count"_a = nb::none(), "offsets"_a = nb::none())
      .def("__len__", [](const Table& self) { return self.table.size(); })
      .def_prop_ro("dims",
                   [](const Table& self) {
                     nb::dict sizes;
                     for (const Dimension& dimension : self.dimensions())
                       sizes[dimension.name.c_str()] = dimension.size;
                     return sizes;
                   })
      .def("select", choose_by_dimension<SliceOf<Side>>)
      .def("__getitem__", choose_by_number<SliceOf<Side>>, "indices"_a);
  // Indices are checked by the operation, so a loop over a table would never end.
  table.attr("__iter__") = nb::none();
  return table;
}

}  // namespace

PyPageTable<Slice> table_of_tensors(const std::shared_ptr<Context>& context, nb::handle tensors, nb::handle names,
                                    std::optional<Access> access) {
  std::vector<std::string> axis_names;
  for (const nb::handle name : PyUnicode_Check(names.ptr()) ? nb::make_tuple(names) : nb::tuple{names}) {
    if (!nb::try_cast(name, axis_names.emplace_back())) throw nb::type_error("dims names the tensors' leading axes");
  }
  // An array can be looped over too, so only what is none is taken for a collection.
  const bool is_one = nb::hasattr(tensors, "shape") || nb::hasattr(tensors, "__dlpack__");
  const nb::object all = is_one                           ? nb::make_tuple(tensors)
                         : nb::hasattr(tensors, "values") ? tensors.attr("values")()
                                                          : nb::borrow(tensors);
  PyPageTable<Slice> table;
  std::vector<Slice> slices;
  std::optional<TensorLayout> first;
  for (const nb::handle tensor : all) {
    auto borrowed = std::make_unique<const Borrowed>(tensor, "a tensor of the table", Borrowed::Purpose::to_write);
    const TensorLayout layout{*borrowed, axis_names};
    if (!first) first = layout;
    if (layout != *first) {
      refuse(Errc::invalid_argument,
             "tensor " + std::to_string(slices.size()) +
                 " differs from the first in shape, strides or item size. Make a table for each "
                 "kind, and move them together as a list of pairs.");
    }
    const PyRegion region = register_borrowed(context, std::move(borrowed), access);
    slices.push_back(region.slice);
    table.memories->push_back(region.memory);
  }
  if (!first) refuse(Errc::invalid_argument, "a page table needs at least one tensor");
  table.table = {slices, first->dimensions, first->page_size};
  return table;
}

void bind_page_tables(nb::module_& module) {
  bind_pages(module);
  bind_table<PySlice>(module, "PageTable").def_prop_ro("key", [](const PyPageTable<Slice>& self) {
    for (const std::shared_ptr<Memory>& memory : *self.memories) memory->is_key_out = true;
    return bytes_of(self.table.key());
  });
  bind_table<PyRemoteSlice>(module, "RemotePageTable");
}

}  // namespace weft::python
