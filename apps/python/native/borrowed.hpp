// The memory of a Python object, reached without a copy: through the buffer protocol, DLPack or the CUDA array
// interface.
#pragma once

#include <weft/page_table.hpp>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "streams.hpp"

namespace weft::python {

/// Keeps the object's memory in place while it lives. Make and destroy it with the GIL held.
/// Ask for the layout right after making it: a tensor that is changed in place may take its description with it.
class Borrowed {
 public:
  /// `to_copy` is for a caller that copies the bytes before any Python code can run. It skips the guards on their
  /// owner. `to_write` keeps them too, and takes `is_writable` from the pages where a framework would not know.
  enum class Purpose : std::uint8_t { to_keep, to_copy, to_write };

  /// Takes an array of any layout. `role` names the argument in errors.
  Borrowed(nb::handle object, const char* role, Purpose purpose = Purpose::to_keep);
  /// Memory on the host or on a GPU that no Python object stands for, so the caller has to keep it alive.
  Borrowed(std::uintptr_t address, std::size_t length);
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;
  ~Borrowed() = default;

  [[nodiscard]] std::size_t item_size() const noexcept { return static_cast<std::size_t>(item_size_); }
  [[nodiscard]] std::vector<std::int64_t> shape() const { return {shape_, shape_ + dimensions_}; }
  /// In bytes. They may be negative, or 0.
  [[nodiscard]] std::vector<std::int64_t> strides() const;
  /// From the lowest byte of any item to the highest, with the gaps between them.
  [[nodiscard]] std::span<std::byte> span() const;

  /// The object at the bottom of all views of the bytes, with a hold that keeps them in place. Each of the two has one
  /// reference to it. Storages that are borrowed twice may share their hold.
  struct Owner {
    nb::object object;  ///< Invalid if it is not known.
    std::shared_ptr<const void> hold;
    bool is_storage = false;  ///< PyTorch's, whose tensors hold it without a reference that Python counts.
  };
  [[nodiscard]] Owner owner() const;

  /// Refuses an array with gaps, or in another order than C's.
  void require_contiguous() const;
  /// Refuses an array unless some order of its axes makes it contiguous.
  void require_dense() const;
  void require_on_host() const;
  /// Refuses all but integers. They may lie in any layout.
  [[nodiscard]] std::vector<std::int64_t> integers() const;
  /// The same in one pass, if they are of 32 or 64 bits and lie in a row.
  [[nodiscard]] std::optional<IndexArray> index_array() const;

  std::byte* data = nullptr;  ///< The first item.
  std::size_t size = 0;       ///< Of all items together.
  bool is_writable = true;
  bool is_on_gpu = false;
  /// For GPU memory, the stream that may still be working on it.
  Stream busy_stream;

 private:
  enum class Kind : std::uint8_t { signed_integer, unsigned_integer, other };
  struct View : Py_buffer {
    View() : Py_buffer{} {}
    View(const View&) = delete;
    View& operator=(const View&) = delete;
    ~View() { PyBuffer_Release(this); }
  };

  /// False if the object refuses, as an array on a GPU does, and has DLPack to try.
  bool through_buffer_protocol(nb::handle object);
  void hold_buffers_owner();
  void hold_storage(nb::object storage);
  void through_framework(nb::handle object, Purpose purpose);
  /// Returns the number of the tensor's device.
  int read_dlpack(nb::handle capsule);
  /// The same for the fields of a `_tensors.CudaArray`.
  int read_cuda_array(nb::handle fields);
  [[nodiscard]] bool is_contiguous() const noexcept;
  template <class Integer>
  void gather(const std::byte* from, std::size_t axis, std::vector<std::int64_t>& to) const;

  const char* role_;
  View view_;
  View owners_view_;
  nb::object keeper_;
  nb::object owner_;
  std::shared_ptr<const void> storage_;
  bool may_be_read_only_ = false;  // Whatever the object says.
  Kind kind_ = Kind::other;
  std::int64_t item_size_ = 1;
  std::size_t dimensions_ = 0;
  const std::int64_t* shape_ = nullptr;
  const std::int64_t* strides_ = nullptr;  // Null: contiguous.
  std::int64_t stride_unit_ = 1;           // In bytes.
  std::vector<std::int64_t> own_layout_;   // The shape and then the strides, where the object has no array of them.
};

/// A copy of a few bytes in host memory, such as a key or a header.
std::string copy_of(nb::handle object, const char* role);

/// Page numbers from an array or tensor of integers, or from any sequence of them.
std::vector<std::int64_t> indices_of(nb::handle object);
IndexArray index_array_of(nb::handle object);

}  // namespace weft::python
