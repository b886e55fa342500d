// Reading descriptor lists, and searching regions that may overlap.
#include "nixl_addresses.hpp"

#include <nanobind/stl/string.h>

namespace weft::python::nixl {
namespace {

constinit FromPackage extent_class{"weft.nixl._memory", "Extent"};
constinit Name type_field{"_type"}, words_field{"_words"}, labels_field{"_labels"};

std::uint64_t unsigned_of(nb::handle number) {
  const std::uint64_t value = PyLong_AsUnsignedLong(number.ptr());
  if (value == UINT64_MAX && PyErr_Occurred() != nullptr) throw nb::python_error{};
  return value;
}

bool share_a_device(const Extent& one, const Extent& other) {
  return one.type == other.type && one.device == other.device;
}

/// A `nixlXferDList` of a list of triples of plain integers. Anything else gives None, and is for `make_list`.
nb::object list_of_triples(nb::handle rows, nb::handle type) {
  static constinit FromPackage list_class{"weft.nixl._descriptors", "nixlXferDList"};
  static constinit FromPackage one_row{"weft.nixl._descriptors", "_ONE_ROW"};
  if (!PyList_CheckExact(rows.ptr()) || Py_SIZE(rows.ptr()) == 0 || type.is_none()) return nb::none();
  const Py_ssize_t count = Py_SIZE(rows.ptr());
  const nb::object array = nb::steal(PySequence_Repeat(one_row.get().ptr(), count));
  Py_buffer view;
  if (!array.is_valid() || PyObject_GetBuffer(array.ptr(), &view, PyBUF_WRITABLE) != 0) throw nb::python_error{};
  auto* words = static_cast<std::uint64_t*>(view.buf);
  PyBuffer_Release(&view);  // Nobody else has the array.
  if (Py_SIZE(rows.ptr()) != count) return nb::none();
  for (Py_ssize_t at = 0; at < count; ++at) {
    PyObject* const row = PyList_GetItem(rows.ptr(), at);
    if ((!PyTuple_CheckExact(row) && !PyTuple_Check(row)) || Py_SIZE(row) != 3) return nb::none();
    for (Py_ssize_t field = 0; field < 3; ++field) {
      *words = PyLong_AsUnsignedLong(PyTuple_GetItem(row, field));
      if (*words++ == UINT64_MAX) return PyErr_Clear(), nb::none();
    }
  }
  nb::object list = list_class.blank();
  type_field.set(list, type);
  words_field.set(list, array);
  labels_field.set(list, nb::list{});
  return list;
}

nb::handle checked_list(nb::handle list) {
  static constinit FromPackage list_class{"weft.nixl._descriptors", "nixlXferDList"};
  static constinit FromPackage require{"weft.nixl._descriptors", "require"};
  if (!list.type().is(list_class.get())) require(list_class.get(), list);
  return list;
}

}  // namespace

Extent Extent::of(nb::handle tuple) {
  return {unsigned_of(tuple[0]), unsigned_of(tuple[3]), unsigned_of(tuple[1]), unsigned_of(tuple[2])};
}

std::string Extent::text() const { return nb::str{nb::handle{extent_class(type, address, length, device)}}.c_str(); }

Descriptors::Descriptors(nb::handle type, nb::handle array) : type_(unsigned_of(type)) {
  if (PyObject_GetBuffer(array.ptr(), &view_, PyBUF_SIMPLE) != 0) throw nb::python_error{};
}

Descriptors::Descriptors(nb::handle list) : Descriptors{type_field.of(checked_list(list)), words_field.of(list)} {}

void require_not_empty(const Descriptors& descriptors) {
  if (descriptors.size() == 0) raise_as("nixlNotFoundError", "the descriptor list is empty");
}

std::uint64_t AddressMap::next_edition() noexcept {
  static constinit std::uint64_t latest = 0;
  return ++latest;
}

// To let go of a region may give up the GIL, so these two do that last.
void AddressMap::add(nb::handle extent, nb::object region) {
  std::swap(regions_[Extent::of(extent)], region);
  sorted_.clear();
}

void AddressMap::remove(nb::handle extent) {
  const auto removed = regions_.extract(Extent::of(extent));
  sorted_.clear();
  edition_ = next_edition();
}

void AddressMap::sort() {
  const auto end_of = [](const Extent& extent) { return extent.address + extent.length; };
  sorted_.reserve(regions_.size());
  for (const Regions::value_type& region : regions_) {
    const Extent* rival = sorted_.empty() ? nullptr : &sorted_[sorted_.back().furthest].region->first;
    const bool is_inside =
        rival != nullptr && share_a_device(*rival, region.first) && end_of(*rival) > end_of(region.first);
    sorted_.push_back({&region, is_inside ? sorted_.back().furthest : sorted_.size()});
  }
}

std::size_t AddressMap::number_of(const Descriptors& descriptors, std::size_t row) {
  if (sorted_.empty()) sort();
  const Extent wanted = descriptors[row];
  const auto extent_of = [](const Place& place) -> const Extent& { return place.region->first; };
  const auto after =
      std::ranges::upper_bound(sorted_, Extent{wanted.type, wanted.device, wanted.address, UINT64_MAX}, {}, extent_of);
  // A descriptor that is a whole region takes that one, as a larger one around it may be deregistered first.
  for (auto at = after; at != sorted_.begin() && extent_of(*--at) >= wanted;) {
    if (extent_of(*at) == wanted) return static_cast<std::size_t>(at - sorted_.begin());
  }
  if (after != sorted_.begin()) {
    const std::size_t number = std::prev(after)->furthest;
    const Extent& region = extent_of(sorted_[number]);
    if (share_a_device(region, wanted) && wanted.length <= region.length &&
        wanted.address - region.address <= region.length - wanted.length) {
      return number;
    }
  }
  raise_as("nixlNotFoundError", "descriptor " + std::to_string(row) + ", " + wanted.text() +
                                    ", lies in no region that " + owner_ + " has registered");
}

nb::tuple AddressMap::locate(nb::handle type, nb::handle rows) {
  const Descriptors descriptors{type, rows};
  require_not_empty(descriptors);
  std::vector<std::uint64_t> numbers(descriptors.size());
  // Only the regions that are used get a number.
  std::vector<std::pair<Extent, nb::object>> used;
  std::vector<std::size_t> renumbered(regions_.size(), SIZE_MAX);
  for (std::size_t row = 0; row < numbers.size(); ++row) renumbered[numbers[row] = number_of(descriptors, row)] = 0;
  for (std::size_t at = 0; at < renumbered.size(); ++at) {
    if (renumbered[at] == SIZE_MAX) continue;
    renumbered[at] = used.size();
    used.emplace_back(*sorted_[at].region);
  }
  for (std::uint64_t& number : numbers) number = renumbered[number];
  nb::list extents, regions;
  for (const auto& [extent, region] : used) {
    extents.append(extent_class(extent.type, extent.address, extent.length, extent.device));
    regions.append(region);
  }
  return nb::make_tuple(bytes_of(std::as_bytes(std::span{numbers})), extents, regions);
}

void bind_addresses(nb::module_& module) {
  module.def("_list_of_triples", list_of_triples, "rows"_a.none(), "memory_type"_a.none());
  nb::class_<AddressMap>(module, "_AddressMap")
      .def(nb::init<std::string>(), "owner"_a)
      .def("add", &AddressMap::add, "extent"_a, "region"_a)
      .def("remove", &AddressMap::remove, "extent"_a)
      .def("locate", &AddressMap::locate, "memory_type"_a, "rows"_a);
}

}  // namespace weft::python::nixl
