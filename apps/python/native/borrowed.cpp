// Reading the descriptions of an array, and keeping its owner from moving or freeing its bytes.
#include "borrowed.hpp"

#include <bit>
#include <cstring>

#include "address_range.hpp"
#include "torch_storage.hpp"

namespace weft::python {
namespace {

// DLPack's layouts, which its major version fixes.
struct DlTensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t dimensions;
  std::uint8_t type_code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;
  std::uint64_t byte_offset;
};
struct DlVersioned {
  std::uint32_t major;
  std::uint32_t minor;
  void* manager;
  void* deleter;
  std::uint64_t flags;
  DlTensor tensor;
};
static_assert(sizeof(DlTensor) == 48 && sizeof(DlVersioned) == 80);

constexpr std::int32_t dl_cpu = 1, dl_cuda = 2, dl_cuda_pinned = 3, dl_cuda_managed = 13;
constexpr std::uint8_t dl_signed = 0, dl_unsigned = 1;
constexpr std::uint64_t dl_read_only = 1;

/// In a `struct` format, the names of fields stand between colons.
bool holds_objects(std::string_view format) {
  bool is_in_name = false;
  return std::ranges::any_of(format, [&](char letter) {
    is_in_name ^= letter == ':';
    return letter == 'O' && !is_in_name;
  });
}

/// The same for a NumPy array whose type has no format.
bool has_objects_in_dtype(nb::handle array) {
  return nb::getattr(nb::getattr(array, "dtype", nb::none()), "hasobject", nb::none()).ptr() == Py_True;
}

/// It imports nothing: there is no such array before the program has imported NumPy.
bool is_numpy_array(nb::handle object) {
  static constinit Name numpy{"numpy"};
  static constinit PyTypeObject* array_type = nullptr;
  if (array_type == nullptr) {
    const nb::object module = nb::borrow(PyDict_GetItem(PyImport_GetModuleDict(), numpy.interned().ptr()));
    if (!module.is_valid()) return false;
    nb::object type = nb::getattr(module, "ndarray", nb::none());
    if (!PyType_Check(type.ptr())) return false;
    array_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
  }
  return PyObject_TypeCheck(object.ptr(), array_type);
}

/// `first * second + more`, for numbers that a producer may have got wrong.
std::int64_t checked_extent(std::int64_t first, std::int64_t second, std::int64_t more = 0) {
  std::int64_t result = 0;
  if (__builtin_mul_overflow(first, second, &result) || __builtin_add_overflow(result, more, &result))
    refuse(Errc::invalid_argument, "an array's shape and strides describe more bytes than memory holds");
  return result;
}

constexpr const char* indices_role = "the page indices";

bool is_array(nb::handle object) {
  static constinit Name dlpack{"__dlpack__"};
  return !PyList_CheckExact(object.ptr()) && (PyObject_CheckBuffer(object.ptr()) != 0 || dlpack.is_in(object));
}

std::byte* pointer_at(std::uintptr_t address) noexcept {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr): Python knows it as a number.
}

}  // namespace

Borrowed::Borrowed(nb::handle object, const char* role, Purpose purpose) : role_(role) {
  if (PyObject_CheckBuffer(object.ptr()) == 0 || !through_buffer_protocol(object)) {
    through_framework(object, purpose);
  } else if (purpose != Purpose::to_copy) {
    hold_buffers_owner();
  }
  if (purpose == Purpose::to_write && may_be_read_only_ && is_writable) is_writable = has_writable_ends(span());
}

Borrowed::Borrowed(std::uintptr_t address, std::size_t length)
    : data(pointer_at(address)),
      size(length),
      is_on_gpu(gpu_of(data) != -1),
      role_("the memory"),
      dimensions_(1),
      own_layout_{static_cast<std::int64_t>(length)} {
  shape_ = own_layout_.data();
  is_writable = is_on_gpu || without_gil([&] { return is_writable_host_range(address, length); });
}

bool Borrowed::through_buffer_protocol(nb::handle object) {
  if (PyObject_GetBuffer(object.ptr(), &view_, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();  // NumPy has no format for some types, such as bfloat16, and gives their bytes all the same.
    if (PyObject_GetBuffer(object.ptr(), &view_, PyBUF_STRIDED_RO) != 0) {
      nb::python_error refusal;
      if (nb::hasattr(object, "__dlpack__")) return false;
      throw std::move(refusal);
    }
  }
  std::string_view format = view_.format != nullptr ? view_.format : "";
  if (format.empty() ? has_objects_in_dtype(object) : holds_objects(format))
    refuse(Errc::invalid_argument, std::string{role_} + " holds Python objects, not bytes");
  constexpr std::string_view native_orders = std::endian::native == std::endian::little ? "@=<" : "@=>";
  format.remove_prefix(std::min(format.find_first_not_of(native_orders), format.size()));
  if (format.size() == 1 && format.find_first_of("bhilqn") == 0) kind_ = Kind::signed_integer;
  if (format.size() == 1 && format.find_first_of("BHILQN") == 0) kind_ = Kind::unsigned_integer;
  data = static_cast<std::byte*>(view_.buf);
  size = static_cast<std::size_t>(view_.len);
  is_writable = view_.readonly == 0;
  item_size_ = view_.itemsize;
  dimensions_ = static_cast<std::size_t>(view_.ndim);
  shape_ = view_.shape;
  strides_ = view_.strides;
  return true;
}

/// Most objects refuse to be resized or closed while a view is out. NumPy counts no views, and takes none of the `mmap`
/// or `bytearray` that an array is made on. So this goes down to the object that owns the bytes.
void Borrowed::hold_buffers_owner() {
  static constinit Name base_of_array{"base"};
  nb::object owner = nb::borrow(view_.obj);
  while (owner.is_valid()) {
    if (PyMemoryView_Check(owner.ptr())) {
      // Unlike a look at its fields, the attribute raises if the view has been released.
      owner = nb::getattr(owner, "obj");
    } else if (!is_numpy_array(owner)) {
      break;
    } else if (nb::object base = base_of_array.of(owner); !base.is_none()) {
      owner = std::move(base);
    } else {
      keeper_ = nb::weakref{owner};  // Even with `refcheck=False`, NumPy resizes no array that has a weak reference.
      owner_ = std::move(owner);
      return;
    }
  }
  owner_ = owner;
  if (!owner.is_valid() || owner.ptr() == view_.obj) return;
  if (PyObject_CheckBuffer(owner.ptr()) == 0) {
    static constinit FromPackage storage_of{"weft._tensors", "storage_of"};
    if (nb::object storage = storage_of(owner); !storage.is_none()) hold_storage(std::move(storage));
    may_be_read_only_ = true;
    return;
  }
  if (PyObject_GetBuffer(owner.ptr(), &owners_view_, PyBUF_STRIDED_RO) == 0) return;
  // A closed `mmap` says so with a ValueError. Any other owner that refuses a view keeps its bytes as it did before.
  if (PyErr_ExceptionMatches(PyExc_ValueError) != 0) throw nb::python_error{};
  PyErr_Clear();
}

void Borrowed::hold_storage(nb::object storage) {
  owner_ = storage;
  storage_ = hold_torch_storage(std::move(storage), is_on_gpu);
}

Borrowed::Owner Borrowed::owner() const {
  if (storage_) return {owner_, storage_, true};
  if (!owner_.is_valid() || PyObject_CheckBuffer(owner_.ptr()) == 0) return {};
  const auto whole = std::make_shared<Borrowed>(owner_, role_);
  whole->owner_.reset();
  return {owner_, whole};
}

void Borrowed::through_framework(nb::handle object, Purpose purpose) {
  static constinit FromPackage export_torch{"weft._tensors", "export_torch"};
  static constinit FromPackage gpu_to_order_on{"weft._tensors", "gpu_to_order_on"};
  static constinit FromPackage export_other{"weft._tensors", "export"};
  nb::object exported = export_torch(object, role_);
  const bool is_torch = !exported.is_none();
  if (!is_torch) {
    const nb::object gpu = gpu_to_order_on(object);
    std::optional<RelaxedCaptureMode> relaxed;
    if (!gpu.is_none()) {
      // This throws if the producer's use of the default stream would ruin a capture.
      static_cast<void>(is_idle(nullptr, nb::cast<int>(gpu)));
      relaxed.emplace();
    }
    exported = export_other(object, role_, !gpu.is_none());
  }
  const auto part = [&](Py_ssize_t at) { return nb::handle{PyTuple_GetItem(exported.ptr(), at)}; };
  keeper_ = nb::borrow(part(0));
  const int device = PyTuple_Check(keeper_.ptr()) ? read_cuda_array(keeper_) : read_dlpack(keeper_);
  std::int64_t bytes = item_size_;
  for (std::size_t axis = 0; axis < dimensions_; ++axis) bytes = checked_extent(bytes, shape_[axis]);
  size = static_cast<std::size_t>(bytes);
  busy_stream = stream_from(part(1), device);
  // The CUDA array interface may describe host memory, which has no default stream.
  if (busy_stream && device == -1 && (busy_stream->handle == nullptr || size == 0)) busy_stream.reset();
  if (is_torch && size != 0 && data != nullptr && purpose != Purpose::to_copy) hold_storage(nb::borrow(part(2)));
  // PyTorch has no read-only tensors. What it can resize, it has allocated itself.
  static constinit Name resizable{"resizable"};
  may_be_read_only_ = purpose == Purpose::to_write && !is_on_gpu && !busy_stream &&
                      (!is_torch || resizable.of(part(2))().ptr() != Py_True);
}

int Borrowed::read_cuda_array(nb::handle fields) {
  data = pointer_at(nb::cast<std::uintptr_t>(fields.attr("address")));
  is_writable = !nb::cast<bool>(fields.attr("is_read_only"));
  item_size_ = nb::cast<std::int64_t>(fields.attr("item_size"));
  for (const nb::handle length : fields.attr("shape")) own_layout_.push_back(nb::cast<std::int64_t>(length));
  dimensions_ = own_layout_.size();
  for (const nb::handle stride : fields.attr("strides")) own_layout_.push_back(nb::cast<std::int64_t>(stride));
  shape_ = own_layout_.data();
  strides_ = own_layout_.size() > dimensions_ ? shape_ + dimensions_ : nullptr;
  const int gpu = gpu_of(data);
  is_on_gpu = gpu != -1;
  return gpu;
}

/// The capsule stays unconsumed: it keeps the tensor alive, and its own destructor lets go.
int Borrowed::read_dlpack(nb::handle capsule) {
  const bool is_versioned = PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") != 0;
  const void* content = PyCapsule_GetPointer(capsule.ptr(), is_versioned ? "dltensor_versioned" : "dltensor");
  if (content == nullptr) throw nb::python_error{};
  const auto* tensor = static_cast<const DlTensor*>(content);
  if (is_versioned) {
    const auto* versioned = static_cast<const DlVersioned*>(content);
    if (versioned->major != 1) refuse(Errc::invalid_argument, std::string{role_} + " is of a later DLPack than 1");
    is_writable = (versioned->flags & dl_read_only) == 0;
    tensor = &versioned->tensor;
  }

  const std::int32_t device = tensor->device_type;
  is_on_gpu = device == dl_cuda;
  if (!is_on_gpu && device != dl_cpu && device != dl_cuda_pinned && device != dl_cuda_managed)
    refuse(Errc::invalid_argument, std::string{role_} + " is neither in host nor in CUDA memory");
  const int bits = tensor->bits * tensor->lanes;
  if (bits % 8 != 0)
    refuse(Errc::invalid_argument, std::string{role_} + " has items that are no whole bytes. View it as uint8.");
  if (tensor->lanes == 1 && tensor->type_code == dl_signed) kind_ = Kind::signed_integer;
  if (tensor->lanes == 1 && tensor->type_code == dl_unsigned) kind_ = Kind::unsigned_integer;
  data = static_cast<std::byte*>(tensor->data) + tensor->byte_offset;
  item_size_ = stride_unit_ = bits / 8;
  dimensions_ = static_cast<std::size_t>(tensor->dimensions);
  shape_ = tensor->shape;
  strides_ = tensor->strides;
  return tensor->device_id;
}

std::vector<std::int64_t> Borrowed::strides() const {
  std::vector<std::int64_t> in_bytes(dimensions_);
  std::int64_t if_contiguous = item_size_;
  for (std::size_t axis = dimensions_; axis-- != 0; if_contiguous = checked_extent(if_contiguous, shape_[axis]))
    in_bytes[axis] = strides_ != nullptr ? checked_extent(strides_[axis], stride_unit_) : if_contiguous;
  return in_bytes;
}

std::span<std::byte> Borrowed::span() const {
  if (is_contiguous()) return {data, size};
  const std::vector<std::int64_t> in_bytes = strides();
  std::int64_t lowest = 0;
  std::int64_t end = item_size_;
  for (std::size_t axis = 0; axis < dimensions_; ++axis) {
    std::int64_t& bound = in_bytes[axis] < 0 ? lowest : end;
    bound = checked_extent(shape_[axis] - 1, in_bytes[axis], bound);
  }
  return {data + lowest, static_cast<std::size_t>(checked_extent(lowest, -1, end))};
}

bool Borrowed::is_contiguous() const noexcept {
  if (size == 0 || strides_ == nullptr) return true;
  std::int64_t expected = item_size_;
  for (std::size_t axis = dimensions_; axis-- != 0; expected *= shape_[axis]) {
    if (shape_[axis] != 1 && strides_[axis] * stride_unit_ != expected) return false;
  }
  return true;
}

void Borrowed::require_contiguous() const {
  if (is_contiguous()) return;
  refuse(Errc::invalid_argument, std::string{role_} +
                                     " is not contiguous in C order. Pass a contiguous copy, or register the whole "
                                     "array and choose its parts with a page table.");
}

void Borrowed::require_dense() const {
  if (is_contiguous()) return;
  const std::vector<std::int64_t> in_bytes = strides();
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t axis = 0; axis < dimensions_; ++axis) {
    if (shape_[axis] != 1) axes.emplace_back(in_bytes[axis], shape_[axis]);
  }
  std::ranges::sort(axes);
  std::int64_t expected = item_size_;
  for (const auto& [stride, length] : axes) {
    if (stride == std::exchange(expected, expected * length)) continue;
    refuse(Errc::invalid_argument,
           std::string{role_} +
               " is not contiguous in any order of its axes: it has gaps, repeats items, or runs backwards. Register "
               "the whole array or its storage, and choose its parts with slices or a page table.");
  }
}

void Borrowed::require_on_host() const {
  if (is_on_gpu) refuse(Errc::invalid_argument, std::string{role_} + " must be in host memory");
}

template <class Integer>
void Borrowed::gather(const std::byte* from, std::size_t axis, std::vector<std::int64_t>& to) const {
  const auto load = [](const std::byte* place) {
    Integer value = 0;
    std::memcpy(&value, place, sizeof value);
    return static_cast<std::int64_t>(value);
  };
  if (axis == 0 && is_contiguous()) {
    to.resize(size / sizeof(Integer));
    for (std::size_t at = 0; at < to.size(); ++at) to[at] = load(from + at * sizeof(Integer));
  } else if (axis == dimensions_) {
    to.push_back(load(from));
  } else {
    for (std::int64_t at = 0; at < shape_[axis]; ++at)
      gather<Integer>(from + at * strides_[axis] * stride_unit_, axis + 1, to);
  }
}

std::vector<std::int64_t> Borrowed::integers() const {
  require_on_host();
  std::vector<std::int64_t> values;
  if (size == 0) return values;  // An empty array is of floats, unless its maker says otherwise.
  const bool is_signed = kind_ == Kind::signed_integer;
  switch (kind_ == Kind::other ? 0 : item_size_) {
    case 1:
      is_signed ? gather<std::int8_t>(data, 0, values) : gather<std::uint8_t>(data, 0, values);
      break;
    case 2:
      is_signed ? gather<std::int16_t>(data, 0, values) : gather<std::uint16_t>(data, 0, values);
      break;
    case 4:
      is_signed ? gather<std::int32_t>(data, 0, values) : gather<std::uint32_t>(data, 0, values);
      break;
    case 8:
      gather<std::int64_t>(data, 0, values);
      break;
    default:
      throw nb::type_error((std::string{role_} + " must be integers, in this machine's byte order").c_str());
  }
  return values;
}

std::optional<IndexArray> Borrowed::index_array() const {
  const auto copy = [&]<class Integer>(Integer /*kind*/) {
    return IndexArray{std::span{reinterpret_cast<const Integer*>(data), size / sizeof(Integer)}};
  };
  if (is_on_gpu || kind_ == Kind::other || !is_contiguous()) return std::nullopt;
  if (item_size_ == 8) return copy(std::int64_t{});
  if (item_size_ == 4) return kind_ == Kind::signed_integer ? copy(std::int32_t{}) : copy(std::uint32_t{});
  return std::nullopt;
}

std::string copy_of(nb::handle object, const char* role) {
  const Borrowed bytes{object, role, Borrowed::Purpose::to_copy};
  bytes.require_contiguous();
  bytes.require_on_host();
  return {reinterpret_cast<const char*>(bytes.data), bytes.size};
}

IndexArray index_array_of(nb::handle object) {
  if (is_array(object)) {
    const Borrowed given{object, indices_role, Borrowed::Purpose::to_copy};
    if (std::optional<IndexArray> array = given.index_array()) return std::move(*array);
  }
  return IndexArray{indices_of(object)};
}

std::vector<std::int64_t> indices_of(nb::handle object) {
  static constinit Name copy_to_host{"cpu"};
  const bool is_list = PyList_CheckExact(object.ptr());
  if (is_array(object)) {
    const Borrowed given{object, indices_role, Borrowed::Purpose::to_copy};
    if (!given.is_on_gpu || !copy_to_host.is_in(object)) return given.integers();
    // The copy to the host uses the tensor's stream, and this throws if that is being captured.
    if (given.busy_stream) static_cast<void>(is_idle(given.busy_stream->handle, given.busy_stream->gpu));
    const RelaxedCaptureMode relaxed;
    return Borrowed{copy_to_host.of(object)(), indices_role, Borrowed::Purpose::to_copy}.integers();
  }
  std::vector<std::int64_t> indices;
  const auto append = [&](nb::handle item) {
    if (PyBool_Check(item.ptr())) throw nb::type_error("the page indices must be integers, not a mask of booleans");
    const std::int64_t index = PyLong_AsLongLong(item.ptr());
    if (index == -1 && PyErr_Occurred() != nullptr) throw nb::python_error{};
    indices.push_back(index);
  };
  if (PyIndex_Check(object.ptr()) != 0) {
    append(object);
  } else if (is_list) {
    indices.reserve(static_cast<std::size_t>(Py_SIZE(object.ptr())));
    // An item's `__index__` may change the list, so its size is read anew and the item is held.
    for (Py_ssize_t at = 0; at < Py_SIZE(object.ptr()); ++at) append(nb::borrow(PyList_GetItem(object.ptr(), at)));
  } else {
    // A slice of a peer's table can be of any length, and costs nothing until it is spelt out.
    constexpr std::size_t longest_list = std::size_t{1} << 27U;
    const std::size_t length = nb::len_hint(object);
    if (length > longest_list) {
      refuse(Errc::limit_exceeded, "the list has " + std::to_string(length) + " pages, and the limit is " +
                                       std::to_string(longest_list) + ". Make several lists.");
    }
    indices.reserve(length);
    for (const nb::handle item : object) append(item);
  }
  return indices;
}

}  // namespace weft::python
