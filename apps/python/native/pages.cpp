// Binds the choosing of pages from a table, and grants of them.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "future.hpp"
#include "page_tables.hpp"

namespace weft::python {
namespace {

/// `weft.PageGrant`
struct PyPageGrant {
  std::shared_ptr<const Memories> memories;
  Owned<PageGrant> grant;
};

/// Unlike a list's, a slice that reaches outside is refused: to cut it short would move fewer pages than were meant.
nb::object range_in(nb::handle slice, std::size_t count, std::string_view whole, const char* unit) {
  static constinit FromPackage range{"builtins", "range"};
  for (const char* name : {"start", "stop"}) {
    const nb::object given = slice.attr(name);
    if (given.is_none()) continue;
    const std::int64_t place = PyLong_AsLongLong(given.ptr());
    if (place == -1 && PyErr_Occurred() != nullptr) throw nb::python_error{};
    if (std::cmp_greater(place, count) || place < -static_cast<std::int64_t>(count)) {
      refuse(Errc::out_of_bounds, std::string{"the slice's "} + name + " is " + std::to_string(place) + ", in " +
                                      std::string{whole} + " of " + std::to_string(count) + unit);
    }
  }
  return range(count)[slice];
}

/// A range without gaps stays one, so that neighbours in memory can make one page.
std::variant<IndexArray, IndexRange> indices_in(nb::handle which, const Dimension& dimension) {
  const nb::object given = PySlice_Check(which.ptr())
                               ? range_in(which, dimension.size, "a dimension \"" + dimension.name + "\"", " entries")
                               : nb::borrow(which);
  if (!PyRange_Check(given.ptr()) || nb::cast<std::int64_t>(given.attr("step")) != 1) return index_array_of(given);
  const std::size_t count = nb::len(given);
  return IndexRange{count == 0 ? 0 : static_cast<std::size_t>(nb::cast<std::int64_t>(given.attr("start"))), count};
}

PyPageGrant grant_pages(const PyPages<Slice>& self, std::optional<std::string_view> access) {
  auto common = static_cast<unsigned>(Access::read_write);
  for (const std::shared_ptr<Memory>& memory : *self.memories) common &= static_cast<unsigned>(memory->access);
  const Access rights = access ? access_named(*access) : static_cast<Access>(common);
  return {self.memories, Owned{without_gil([&] { return PageGrant{self.chosen->pages(), rights}; })}};
}

PyFuture revoke_pages(const PyPageGrant& self) {
  const std::shared_ptr<PageGrant> grant = self.grant.get();
  return PyFuture{without_gil([&] { return grant->revoke(); }), {}};
}

}  // namespace

template <class SliceType>
PyPages<SliceType> choose_by_dimension(const PyPageTable<SliceType>& table, const nb::kwargs& choices) {
  const std::vector<Dimension>& dimensions = table.dimensions();
  typename Chosen<SliceType>::Parts parts;
  std::size_t count = 1;
  for (const Dimension& dimension : dimensions) {
    const nb::object which = nb::borrow(PyDict_GetItemString(choices.ptr(), dimension.name.c_str()));
    if (!which.is_valid()) {
      count *= dimension.size;
      continue;
    }
    const auto& indices = parts.emplace_back(dimension.name, indices_in(which, dimension)).indices;
    const auto* range = std::get_if<IndexRange>(&indices);
    count *= range != nullptr ? range->count : std::get<0>(indices).size();
  }
  if (parts.size() != choices.size()) {
    std::string known;
    for (const Dimension& dimension : dimensions) known += (known.empty() ? "" : ", ") + dimension.name;
    refuse(Errc::invalid_argument, "select got the names " + std::string{nb::repr(choices.keys()).c_str()} +
                                       ", and the table's dimensions are: " + known);
  }
  return {std::make_shared<const Chosen<SliceType>>(table.table, std::move(parts), count), table.memories};
}

template <class SliceType>
PyPages<SliceType> choose_by_number(const PyPageTable<SliceType>& table, nb::handle indices) {
  const bool is_slice = PySlice_Check(indices.ptr());
  if (table.table.has_dimensions()) {
    if (is_slice && indices.equal(nb::slice{nb::none(), nb::none(), nb::none()})) return choose_by_dimension(table, {});
    refuse(Errc::invalid_argument, "the table has dimensions, so its pages have no numbers. Choose them with select.");
  }
  IndexArray numbers =
      index_array_of(is_slice ? range_in(indices, table.table.size(), "a table", " pages") : nb::borrow(indices));
  const std::size_t count = numbers.size();
  return {std::make_shared<const Chosen<SliceType>>(table.table, std::move(numbers), count), table.memories};
}

template PyPages<Slice> choose_by_dimension(const PyPageTable<Slice>&, const nb::kwargs&);
template PyPages<RemoteSlice> choose_by_dimension(const PyPageTable<RemoteSlice>&, const nb::kwargs&);
template PyPages<Slice> choose_by_number(const PyPageTable<Slice>&, nb::handle);
template PyPages<RemoteSlice> choose_by_number(const PyPageTable<RemoteSlice>&, nb::handle);

void bind_pages(nb::module_& module) {
  nb::class_<PyPageGrant>(module, "PageGrant")
      .def_prop_ro("key", [](const PyPageGrant& self) { return bytes_of(self.grant.get()->key()); })
      .def("revoke", revoke_pages)
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](const PyPageGrant& self, const nb::args&) { revoke_pages(self).wait({}); });
  nb::class_<PyPages<Slice>>(module, "Pages")
      .def("__len__", [](const PyPages<Slice>& self) { return self.chosen->count; })
      .def("grant", grant_pages, "access"_a = nb::none());
  nb::class_<PyPages<RemoteSlice>>(module, "RemotePages").def("__len__", [](const PyPages<RemoteSlice>& self) {
    return self.chosen->count;
  });
}

}  // namespace weft::python
