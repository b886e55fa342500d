// Binds regions, slices and grants.
#include "memory.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "future.hpp"

namespace weft::python {
namespace {

constexpr std::array<const char*, 4> access_names{"none", "read", "write", "read_write"};

/// `weft.Grant`
struct PyGrant {
  std::shared_ptr<Memory> memory;
  Owned<Grant> grant;
};

[[noreturn]] void refuse_released() { refuse(Errc::invalid_argument, "the region was released"); }

void require_inside(std::size_t offset, std::size_t size, std::size_t whole) {
  if (offset <= whole && size <= whole - offset) return;
  refuse(Errc::out_of_bounds, "the slice asks for " + std::to_string(size) + " bytes at offset " +
                                  std::to_string(offset) + " of " + std::to_string(whole) + " bytes");
}

/// Unlike a list's, a slice that reaches outside is refused: to cut it short would move fewer bytes than were meant.
template <class Whole>
auto part_in(const Whole& whole, const nb::slice& range) {
  const std::size_t size = whole.get().size();
  const auto place_of = [&](const char* name, std::size_t otherwise) {
    const nb::object given = range.attr(name);
    if (given.is_none()) return otherwise;
    const std::int64_t place = PyLong_AsLongLong(given.ptr());
    if (place == -1 && PyErr_Occurred() != nullptr) throw nb::python_error{};
    return static_cast<std::size_t>(place) + (place < 0 ? size : 0);
  };
  if (place_of("step", 1) != 1) refuse(Errc::invalid_argument, "a slice has no step. Use a page table with a stride.");
  const std::size_t start = place_of("start", 0);
  return whole.part(start, place_of("stop", size) - start);
}

int give_view(PyObject* self, Py_buffer* view, int flags) {
  view->obj = nullptr;
  auto* whole = bound<PySlice>(self);
  if (whole == nullptr || !whole->memory || whole->memory->is_on_gpu) {
    PyErr_SetString(PyExc_BufferError, "the region was released, or is in GPU memory");
    return -1;
  }
  if (!whole->viewed)
    whole->viewed = std::make_shared<decltype(whole->viewed)::element_type>(whole->memory, whole->slice);
  const std::span<std::byte> bytes = whole->slice.bytes();
  return PyBuffer_FillInfo(view, self, bytes.data(), static_cast<Py_ssize_t>(bytes.size()),
                           whole->memory->is_writable ? 0 : 1, flags);
}

void release_region(PyRegion& region) {
  const std::shared_ptr<Memory> memory = std::move(region.memory);
  region.slice = {};
  if (memory) memory->region.reset();
}

PyGrant grant_of(const PyRegion& region, std::size_t offset, std::optional<std::size_t> size,
                 std::optional<std::string_view> access) {
  const std::size_t whole = region.get().size();
  const Region& open = region.memory->open();
  const Access rights = access ? access_named(*access) : region.memory->access;
  return {region.memory, Owned{open.grant(offset, size.value_or(whole - std::min(offset, whole)), rights)}};
}

PyFuture revoke_grant(const PyGrant& self) {
  const std::shared_ptr<Grant> grant = self.grant.get();
  return PyFuture{without_gil([&] { return grant->revoke(); }), {}};
}

std::uintptr_t address_of(const PySlice& self) { return reinterpret_cast<std::uintptr_t>(self.get().bytes().data()); }
std::uint64_t address_of(const PyRemoteSlice& self) { return self.region.address() + self.slice.offset(); }

Key key_of_region(const PyRegion& region) {
  if (!region.memory) refuse_released();
  region.memory->is_key_out = true;
  return region.memory->open().key();
}

template <class Class, class... Extra>
void bind_slice(nb::module_& module, const char* name, const Extra&... extra) {
  nb::class_<Class>(module, name, extra...)
      .def("__len__", [](const Class& self) { return self.slice.size(); })
      .def_prop_ro("offset", [](const Class& self) { return self.slice.offset(); })
      .def_prop_ro("address", [](const Class& self) { return address_of(self); })
      .def("slice", &Class::part, "offset"_a, "size"_a)
      .def("__getitem__", &part_in<Class>, "range"_a);
}

}  // namespace

const Region& Memory::open() const {
  if (!region.get()) refuse_released();
  return *region.get();
}

const Slice& PySlice::get() const {
  if (!memory) refuse_released();
  return slice;
}

PySlice PySlice::part(std::size_t offset, std::size_t size) const {
  require_inside(offset, size, get().size());
  return {memory->open().slice(slice.offset() + offset, size), memory};
}

PyRemoteSlice PyRemoteSlice::part(std::size_t offset, std::size_t size) const {
  require_inside(offset, size, slice.size());
  return {region.slice(slice.offset() + offset, size), region};
}

LocalArgument::LocalArgument(nb::handle object, Use use) {
  if (const auto* slice = bound<PySlice>(object)) {
    bytes.slice = slice->get();
    keep = slice->memory;
    return;
  }
  auto borrowed =
      std::make_shared<const Borrowed>(object, use == Use::source ? "the source" : "the destination",
                                       use == Use::source ? Borrowed::Purpose::to_keep : Borrowed::Purpose::to_write);
  borrowed->require_contiguous();
  if (use == Use::destination && !borrowed->is_writable) refuse(Errc::access_denied, "the destination is read-only");
  bytes.range = {borrowed->data, borrowed->size};
  busy_stream = borrowed->busy_stream;
  keep = std::move(borrowed);
}

Access access_named(std::string_view name) {
  const auto* found = std::ranges::find(access_names, name);
  if (found != access_names.end()) return static_cast<Access>(found - access_names.begin());
  refuse(Errc::invalid_argument, "access is none, read, write or read_write, and not \"" + std::string{name} + "\"");
}

std::optional<Key> key_of(nb::handle object) {
  if (const auto* region = bound<PyRegion>(object)) return key_of_region(*region);
  if (const auto* grant = bound<PyGrant>(object)) return grant->grant.get()->key();
  return std::nullopt;
}

void bind_memory(nb::module_& module) {
  static const std::array<PyType_Slot, 2> view_slots{{{Py_bf_getbuffer, reinterpret_cast<void*>(give_view)}, {}}};
  bind_slice<PySlice>(module, "Slice", nb::type_slots(view_slots.data()));
  bind_slice<PyRemoteSlice>(module, "RemoteSlice");

  nb::class_<PyGrant>(module, "Grant")
      .def_prop_ro("key", [](const PyGrant& self) { return bytes_of(self.grant.get()->key()); })
      .def("revoke", revoke_grant)
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](const PyGrant& self, const nb::args&) { revoke_grant(self).wait({}); });

  nb::class_<PyRegion, PySlice>(module, "Region", nb::type_slots(view_slots.data()))
      .def_prop_ro("key", [](const PyRegion& self) { return bytes_of(key_of_region(self)); })
      .def("grant", grant_of, "offset"_a = 0, "size"_a = nb::none(), "access"_a = nb::none())
      .def("release", release_region)
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](PyRegion& self, const nb::args&) { release_region(self); });

  nb::class_<PyRemoteRegion, PyRemoteSlice>(module, "RemoteRegion")
      .def_prop_ro("access", [](const PyRemoteRegion& self) {
        return access_names.at(static_cast<std::size_t>(self.region.access()));
      });
}

}  // namespace weft::python
