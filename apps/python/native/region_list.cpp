// Each tensor is a region. What is saved is the interpreter's work for each, and giving up the GIL for each.
#include "region_list.hpp"

#include <cstring>
#include <numeric>

#include "torch_storage.hpp"

namespace weft::python {
namespace {

/// A tensor's bytes, and what keeps them in place.
struct HeldBytes {
  std::span<std::byte> bytes;
  std::shared_ptr<const void> hold;
  bool is_writable = true;
  bool is_on_gpu = false;
};

/// The region goes first, so no peer reaches memory that was given back.
struct ListedMemory {
  std::shared_ptr<const void> hold;
  Memory memory;
};

/// A method without arguments, or a property, that is looked up once for all the objects of a list.
class Member {
 public:
  /// `type` is None if PyTorch has not been imported.
  Member(nb::handle type, const char* name)
      : descriptor_(nb::getattr(type, name, nb::none())),
        get_(PyCallable_Check(descriptor_.ptr()) != 0 ? nullptr : getter_of(descriptor_)) {}

  nb::object operator()(nb::handle object) const {
    PyObject* const answer = get_ != nullptr ? get_(descriptor_.ptr(), object.ptr(), nullptr)
                                             : PyObject_CallFunctionObjArgs(descriptor_.ptr(), object.ptr(), nullptr);
    if (answer == nullptr) throw nb::python_error{};
    return nb::steal(answer);
  }
  [[nodiscard]] bool holds_for(nb::handle object) const { return (*this)(object).ptr() == Py_True; }
  [[nodiscard]] std::size_t number_of(nb::handle object) const { return nb::cast<std::size_t>((*this)(object)); }

 private:
  static descrgetfunc getter_of(nb::handle descriptor) noexcept {
    return reinterpret_cast<descrgetfunc>(PyType_GetSlot(Py_TYPE(descriptor.ptr()), Py_tp_descr_get));
  }

  nb::object descriptor_;
  descrgetfunc get_;
};

class ListReader {
 public:
  /// `types` are those of `_tensors.plain_types`.
  ListReader(const Context& context, nb::handle types)
      : context_(context), tensor_type_(types[0]), parameter_type_(types[1]), storage_type_(types[2]) {}

  HeldBytes read(nb::handle tensor, std::size_t index) {
    if (PyTuple_Check(tensor.ptr())) {
      const auto [address, length] = address_and_length(tensor);
      return {{byte_at(address), length}, {}, true, length != 0 && gpu_of(byte_at(address)) != -1};
    }
    if (is_of_plain_type(tensor)) {
      try {
        if (std::optional<HeldBytes> plain = read_plain(tensor)) return std::move(*plain);
      } catch (const nb::python_error& error) {  // It has no bytes of its own, and `Borrowed` says why.
        if (!error.matches(PyExc_RuntimeError)) throw;
      }
    }
    return read_any(tensor, index);
  }

 private:
  static std::byte* byte_at(std::uintptr_t address) noexcept {
    return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr): Python knows it as a number.
  }
  [[nodiscard]] bool is_of_plain_type(nb::handle tensor) const noexcept {
    return tensor.type().is(tensor_type_) || tensor.type().is(parameter_type_);
  }

  /// The usual PyTorch tensor, in a fraction of the time that a `Borrowed` takes. It declines all else.
  [[nodiscard]] std::optional<HeldBytes> read_plain(nb::handle tensor) const {
    const bool is_on_gpu = !is_cpu_.holds_for(tensor);
    if (is_on_gpu &&
        (!is_cuda_.holds_for(tensor) || std::ranges::count(idle_gpus_, nb::cast<int>(get_device_(tensor))) == 0)) {
      return {};
    }
    if (is_nested_.holds_for(tensor) || is_quantized_.holds_for(tensor) || !is_contiguous_.holds_for(tensor) ||
        is_conj_.holds_for(tensor) || is_neg_.holds_for(tensor)) {
      return {};
    }
    nb::object storage = untyped_storage_(tensor);
    if (!is_on_gpu && is_shared_.holds_for(storage)) return {};
    const std::size_t size = nbytes_.number_of(tensor);
    if (size == 0) return HeldBytes{};
    const std::uintptr_t first = data_ptr_.number_of(tensor), base = storage_data_ptr_.number_of(storage);
    if (base == 0 || first - base + size > storage_nbytes_.number_of(storage)) return {};
    return HeldBytes{{byte_at(first), size}, hold_torch_storage(std::move(storage), is_on_gpu), true, is_on_gpu};
  }

  HeldBytes read_any(nb::handle tensor, std::size_t index) {
    const std::string role = "tensor " + std::to_string(index);
    const auto borrowed = std::make_shared<const Borrowed>(tensor, role.c_str(), Borrowed::Purpose::to_write);
    borrowed->require_contiguous();
    wait_until_idle(context_, borrowed->busy_stream);
    if (borrowed->busy_stream && is_of_plain_type(tensor)) idle_gpus_.push_back(borrowed->busy_stream->gpu);
    return {borrowed->span(), borrowed, borrowed->is_writable, borrowed->is_on_gpu};
  }

  const Context& context_;
  nb::object tensor_type_;
  nb::object parameter_type_;
  nb::object storage_type_;
  Member is_cpu_{tensor_type_, "is_cpu"}, is_cuda_{tensor_type_, "is_cuda"}, get_device_{tensor_type_, "get_device"};
  Member is_nested_{tensor_type_, "is_nested"}, is_quantized_{tensor_type_, "is_quantized"};
  Member is_conj_{tensor_type_, "is_conj"}, is_neg_{tensor_type_, "is_neg"};
  Member is_contiguous_{tensor_type_, "is_contiguous"}, untyped_storage_{tensor_type_, "untyped_storage"};
  Member data_ptr_{tensor_type_, "data_ptr"}, nbytes_{tensor_type_, "nbytes"};
  Member storage_data_ptr_{storage_type_, "data_ptr"}, storage_nbytes_{storage_type_, "nbytes"};
  Member is_shared_{storage_type_, "is_shared"};
  std::vector<int> idle_gpus_;  // Those whose current stream has been waited for.
};

/// Ends the chosen regions in one absence from the interpreter.
void release_where(const Memories& memories, const auto& is_chosen) {
  std::vector<std::shared_ptr<Region>> regions;
  regions.reserve(memories.size());
  for (const std::shared_ptr<Memory>& memory : memories) {
    if (is_chosen(memory)) regions.push_back(memory->region.take());
  }
  without_gil([&] { regions.clear(); });
}

void delete_listed(Memories* dropped) noexcept {
  const std::unique_ptr<Memories> memories{dropped};
  static_cast<void>(attempt([&] { release_where(*memories, [](const auto& it) { return it.use_count() == 1; }); }));
}

void release_list(PyRegionList& list) {
  if (const auto memories = std::move(list.memories)) release_where(*memories, [](const auto&) { return true; });
}

const Memories& regions_in(const PyRegionList& list) {
  if (!list.memories) refuse(Errc::invalid_argument, "the list of regions was released");
  return *list.memories;
}
const std::vector<RemoteRegion>& regions_in(const PyRemoteRegionList& list) { return list.regions; }
const Region& region_at(const PyRegionList& list, std::size_t index) { return regions_in(list)[index]->open(); }
const RemoteRegion& region_at(const PyRemoteRegionList& list, std::size_t index) { return list.regions[index]; }

// A list's key is a mark and the number of keys. Neighbours begin alike, so each key is then the number of bytes that
// it shares with the one before, the number that follow, and those. Keys have their own checksums.
constexpr std::string_view list_mark{"\xd7WL\x01"};

nb::bytes key_of_list(const PyRegionList& list) {
  const auto count = static_cast<std::uint32_t>(regions_in(list).size());
  std::string bytes{list_mark};
  bytes.append(reinterpret_cast<const char*>(&count), sizeof count);
  Key earlier;
  for (std::size_t index = 0; index < count; ++index) {
    const Key key = region_at(list, index).key();
    const std::byte* const rest = std::ranges::mismatch(key, earlier).in1;
    bytes.push_back(static_cast<char>(rest - key.begin()));
    bytes.push_back(static_cast<char>(key.end() - rest));
    bytes.append(reinterpret_cast<const char*>(rest), reinterpret_cast<const char*>(key.end()));
    earlier = key;
  }
  return bytes_of(bytes);
}

/// `count` pieces of `size` bytes, `stride` apart, in one region of a list.
struct Row {
  std::size_t index, offset, size, count, stride;
};

std::vector<Row> rows_from(nb::handle given) {
  constexpr const char* form = "a row is (index, offset, size) or (index, offset, size, count, stride)";
  std::vector<Row> rows;
  const auto add = [&](std::span<const std::int64_t> row) {
    if (row.size() != 3 && row.size() != 5) throw nb::type_error(form);
    if (std::ranges::min(row) < 0)
      refuse(Errc::out_of_bounds, "row " + std::to_string(rows.size()) + " has a negative number");
    const auto at = [&](std::size_t column) { return static_cast<std::size_t>(row[column]); };
    rows.push_back({at(0), at(1), at(2), row.size() == 5 ? at(3) : 1, at(row.size() == 5 ? 4 : 2)});
  };
  if (!nb::hasattr(given, "shape")) {
    for (const nb::handle row : given) add(indices_of(row));
    return rows;
  }
  const std::vector<std::int64_t> numbers = indices_of(given);
  if (!numbers.empty() && nb::len(nb::getattr(given, "shape")) != 2) throw nb::type_error(form);
  const std::size_t width = numbers.empty() ? 0 : numbers.size() / nb::len(given);
  for (std::size_t first = 0; first < numbers.size(); first += width) add(std::span{numbers}.subspan(first, width));
  return rows;
}

template <class SliceType, class List>
PyPages<SliceType> pages_of_list(const List& list, nb::handle given) {
  constexpr std::size_t most_pieces = std::size_t{1} << 27U;
  std::vector<Row> rows = given.is_none() ? std::vector<Row>{} : rows_from(given);
  const std::size_t length = regions_in(list).size();
  for (std::size_t index = 0; given.is_none() && index < length; ++index)
    rows.push_back({index, 0, region_at(list, index).size(), 1, 0});

  PyPageTable<SliceType> pieces;
  for (const Row& row : rows) {
    const auto refuse_row = [&](Errc code, const std::string& cause) {
      refuse(code, "row " + std::to_string(&row - rows.data()) + " " + cause);
    };
    if (row.index >= length)
      refuse_row(Errc::out_of_bounds, "names tensor " + std::to_string(row.index) + " of " + std::to_string(length));
    if (row.size == 0 || row.count == 0) continue;
    const auto& region = region_at(list, row.index);
    std::size_t extent = 0;
    if (__builtin_mul_overflow(row.count - 1, row.stride, &extent) ||
        __builtin_add_overflow(extent, row.size, &extent) || row.offset > region.size() ||
        extent > region.size() - row.offset) {
      refuse_row(Errc::out_of_bounds,
                 "reaches past the " + std::to_string(region.size()) + " bytes of tensor " + std::to_string(row.index));
    }
    const bool has_gaps = row.count > 1 && row.stride != row.size;
    pieces.table.add(region.slice(row.offset, extent), has_gaps ? row.size : extent, has_gaps ? row.stride : extent,
                     has_gaps ? row.count : 1);
    if (pieces.table.size() > most_pieces)
      refuse_row(Errc::limit_exceeded, "passes the limit of " + std::to_string(most_pieces) + " pieces");
  }
  std::vector<std::uint32_t> all(pieces.table.size());
  std::iota(all.begin(), all.end(), 0U);
  if constexpr (std::is_same_v<SliceType, Slice>) pieces.memories = list.memories;
  return {std::make_shared<const Chosen<SliceType>>(pieces.table, IndexArray{all}, all.size()), pieces.memories};
}

std::size_t place_in(const auto& list, std::int64_t index) {
  const std::size_t length = regions_in(list).size();
  const std::size_t place = static_cast<std::size_t>(index) + (index < 0 ? length : 0);
  if (place >= length) throw nb::index_error("the list has no region at that index");
  return place;
}

PySlice local_slice_at(const PyRegionList& list, std::int64_t index) {
  const std::shared_ptr<Memory>& memory = regions_in(list)[place_in(list, index)];
  return {memory->open(), memory};
}

PyRemoteSlice remote_slice_at(const PyRemoteRegionList& list, std::int64_t index) {
  const RemoteRegion& region = list.regions[place_in(list, index)];
  return {region, region};
}

}  // namespace

PyRegionList register_all(const Context& context, nb::handle tensors, std::optional<Access> access) {
  if (nb::hasattr(tensors, "shape") || PyObject_CheckBuffer(tensors.ptr()) != 0)
    throw nb::type_error("register_all takes a list or a mapping of tensors. For one, use register.");
  const nb::object all = nb::hasattr(tensors, "values") ? tensors.attr("values")() : nb::borrow(tensors);
  static constinit FromPackage plain_types{"weft._tensors", "plain_types"};
  ListReader reader{context, plain_types()};
  std::vector<HeldBytes> held;
  for (const nb::handle tensor : all) held.push_back(reader.read(tensor, held.size()));

  const Access wanted = access.value_or(Access::read_write);
  const bool lets_peers_write = wanted == Access::write || wanted == Access::read_write;
  std::vector<std::pair<Region, Access>> regions;
  regions.reserve(held.size());
  without_gil([&] {
    for (const HeldBytes& one : held) {
      const MutableBuffer bytes{one.bytes};
      Region region = one.is_writable ? context.register_memory(bytes, wanted) : context.register_read_only(bytes);
      const Access given = lets_peers_write || !one.is_writable ? context.import_key(region.key()).access() : wanted;
      if (access && given != wanted) {
        refuse(Errc::access_denied,
               "tensor " + std::to_string(regions.size()) + " is read-only, so its access can only be \"read\"");
      }
      regions.emplace_back(std::move(region), given);
    }
  });

  PyRegionList list{{new Memories, delete_listed}};
  list.memories->reserve(held.size());
  for (std::size_t index = 0; index < held.size(); ++index) {
    auto& [region, given] = regions[index];
    HeldBytes& one = held[index];
    // Without write access for peers nothing has told whether the pages can be written, so views of them cannot.
    Memory memory{nullptr, Owned{std::move(region)}, given, lets_peers_write && given == wanted, one.is_on_gpu};
    const auto listed = std::make_shared<ListedMemory>(std::move(one.hold), std::move(memory));
    list.memories->emplace_back(listed, &listed->memory);
  }
  return list;
}

PyRemoteRegionList import_all(const Context& context, std::string_view key) {
  const auto expect = [](bool holds) {
    if (!holds) refuse(Errc::invalid_key, "import_all: the key is damaged, or is not that of a list of regions");
  };
  const auto take = [&](std::size_t size) {
    expect(size <= key.size());
    return std::exchange(key, key.substr(size)).substr(0, size);
  };
  expect(take(list_mark.size()) == list_mark);
  std::uint32_t count = 0;
  std::memcpy(&count, take(sizeof count).data(), sizeof count);
  PyRemoteRegionList list;
  std::string latest;
  while (list.regions.size() < count) {
    const std::string_view lengths = take(2);
    const auto shared = static_cast<std::uint8_t>(lengths[0]), own = static_cast<std::uint8_t>(lengths[1]);
    expect(shared <= latest.size() && own != 0);
    latest.resize(shared);
    list.regions.push_back(context.import_key(latest.append(take(own))));
  }
  expect(key.empty());
  return list;
}

void bind_region_lists(nb::module_& module) {
  nb::class_<PyRegionList>(module, "RegionList")
      .def_prop_ro("key", key_of_list)
      .def("pages", pages_of_list<Slice, PyRegionList>, "rows"_a = nb::none())
      .def("release", release_list)
      .def("__getitem__", local_slice_at, "index"_a)
      .def("__len__", [](const PyRegionList& self) { return regions_in(self).size(); })
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](PyRegionList& self, const nb::args&) { release_list(self); });
  nb::class_<PyRemoteRegionList>(module, "RemoteRegionList")
      .def("pages", pages_of_list<RemoteSlice, PyRemoteRegionList>, "rows"_a = nb::none())
      .def("__getitem__", remote_slice_at, "index"_a)
      .def("__len__", [](const PyRemoteRegionList& self) { return self.regions.size(); });
}

}  // namespace weft::python
