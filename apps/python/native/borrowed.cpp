// Reading the buffer protocol's and DLPack's descriptions of an array.
#include "borrowed.hpp"

#include <bit>
#include <cstring>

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

Stream stream_from(nb::handle number) { return number.is_none() ? Stream{} : nb::cast<std::uintptr_t>(number); }

}  // namespace

Borrowed::Borrowed(nb::handle object, const char* role) : role_(role) {
  if (PyObject_CheckBuffer(object.ptr()) == 0 || !through_buffer_protocol(object)) through_dlpack(object);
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

/// The capsule stays unconsumed: it keeps the tensor alive, and its own destructor lets go.
void Borrowed::through_dlpack(nb::handle object) {
  static constinit FromPackage export_tensor{"weft._tensors", "export"};
  const nb::object exported = export_tensor(object, role_);
  capsule_ = exported[0];
  busy_stream = stream_from(nb::object{exported[1]});

  const bool is_versioned = PyCapsule_IsValid(capsule_.ptr(), "dltensor_versioned") != 0;
  const void* content = PyCapsule_GetPointer(capsule_.ptr(), is_versioned ? "dltensor_versioned" : "dltensor");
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
  size = static_cast<std::size_t>(item_size_);
  for (std::size_t axis = 0; axis < dimensions_; ++axis) size *= static_cast<std::size_t>(shape_[axis]);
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

std::string copy_of(nb::handle object, const char* role) {
  const Borrowed bytes{object, role};
  bytes.require_contiguous();
  bytes.require_on_host();
  return {reinterpret_cast<const char*>(bytes.data), bytes.size};
}

std::vector<std::int64_t> indices_of(nb::handle object) {
  if (PyObject_CheckBuffer(object.ptr()) != 0 || nb::hasattr(object, "__dlpack__")) {
    static constinit FromPackage on_host{"weft._tensors", "on_host"};
    return Borrowed{on_host(object), "the page indices"}.integers();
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
  } else {
    indices.reserve(nb::len_hint(object));
    for (const nb::handle item : object) append(item);
  }
  return indices;
}

Stream stream_of(nb::handle after) {
  static constinit FromPackage busy_stream{"weft._tensors", "busy_stream"};
  return stream_from(busy_stream(after));
}

}  // namespace weft::python
