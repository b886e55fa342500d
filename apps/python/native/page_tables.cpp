// Binds page tables, local and remote alike.
#include <nanobind/stl/optional.h>

#include "memory.hpp"

namespace weft::python {
namespace {

template <class Side>
using SliceOf = decltype(Side::slice);

template <class Side>
void add_run(PyPageTable<SliceOf<Side>>& self, const Side& memory, std::size_t page_size,
             std::optional<std::size_t> given_stride, std::optional<std::size_t> count) {
  const std::size_t size = memory.get().size();
  const std::size_t stride = given_stride.value_or(page_size);
  const std::size_t most = size < page_size ? 0 : (size - page_size) / std::max<std::size_t>(stride, 1) + 1;
  if (self.table.use_count() != 1) self.table = std::make_shared<BasicPageTable<SliceOf<Side>>>(*self.table);
  self.table->add(memory.get(), page_size, stride, count.value_or(most));
  if constexpr (std::is_same_v<Side, PySlice>) self.memories->push_back(memory.memory);
}

template <class Side>
void make_table(PyPageTable<SliceOf<Side>>* self, nb::handle memory, std::size_t page_size,
                std::optional<std::size_t> stride, std::optional<std::size_t> count) {
  PyPageTable<SliceOf<Side>> table;
  const bool is_one = nb::isinstance<PySlice>(memory) || nb::isinstance<PyRemoteSlice>(memory);
  const nb::object runs = is_one ? nb::make_tuple(memory) : nb::borrow(memory);
  for (const nb::handle run : runs) {
    if (!nb::isinstance<Side>(run)) {
      throw nb::type_error(std::is_same_v<Side, PySlice>
                               ? "a PageTable is made of regions or their slices. Register the memory first."
                               : "a RemotePageTable is made of remote regions or their slices. Import the key first.");
    }
    add_run(table, nb::cast<const Side&>(run), page_size, stride, count);
  }
  std::construct_at(self, std::move(table));
}

/// Unlike a list's, a slice that reaches outside is refused: to cut it short would move fewer pages than were meant.
nb::object pages_in(nb::handle slice, std::size_t count) {
  static constinit FromPackage range{"builtins", "range"};
  for (const char* name : {"start", "stop"}) {
    const nb::object given = slice.attr(name);
    if (given.is_none()) continue;
    const std::int64_t place = PyLong_AsLongLong(given.ptr());
    if (place == -1 && PyErr_Occurred() != nullptr) throw nb::python_error{};
    if (std::cmp_greater(place, count) || place < -static_cast<std::int64_t>(count)) {
      refuse(Errc::out_of_bounds, std::string{"the slice's "} + name + " is " + std::to_string(place) +
                                      ", in a table of " + std::to_string(count) + " pages");
    }
  }
  return range(count)[slice];
}

template <class SliceType>
PyPages<SliceType> choose(const PyPageTable<SliceType>& self, nb::handle which) {
  const nb::object indices = PySlice_Check(which.ptr()) ? pages_in(which, self.table->size()) : nb::borrow(which);
  std::vector<std::int64_t> numbers = indices_of(indices);
  return {std::make_shared<const Chosen<SliceType>>(Chosen<SliceType>{self.table, std::move(numbers)}), self.memories};
}

template <class Side>
void bind_table(nb::module_& module, const char* table_name, const char* pages_name) {
  using Table = PyPageTable<SliceOf<Side>>;
  using Chosen = PyPages<SliceOf<Side>>;
  nb::class_<Chosen>(module, pages_name).def("__len__", [](const Chosen& self) { return self.chosen->indices.size(); });
  nb::class_<Table> table{module, table_name};
  table
      .def("__init__", make_table<Side>, "memory"_a, "page_size"_a, nb::kw_only(), "stride"_a = nb::none(),
           "count"_a = nb::none())
      .def("add", add_run<Side>, "memory"_a, "page_size"_a, nb::kw_only(), "stride"_a = nb::none(),
           "count"_a = nb::none())
      .def("__len__", [](const Table& self) { return self.table->size(); })
      .def("__getitem__", choose<SliceOf<Side>>, "indices"_a);
  // Indices are checked by the operation, so a loop over a table would never end.
  table.attr("__iter__") = nb::none();
}

}  // namespace

void bind_page_tables(nb::module_& module) {
  bind_table<PySlice>(module, "PageTable", "Pages");
  bind_table<PyRemoteSlice>(module, "RemotePageTable", "RemotePages");
}

}  // namespace weft::python
