// The memory of a Python object, reached without a copy through the buffer protocol or DLPack.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "interpreter.hpp"

namespace weft::python {

/// A `cudaStream_t`, or none.
using Stream = std::optional<std::uintptr_t>;

/// Keeps the object's memory in place while it lives. Make and destroy it with the GIL held.
class Borrowed {
 public:
  /// `role` names the argument in errors.
  Borrowed(nb::handle object, const char* role);
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;
  ~Borrowed() = default;

  /// Refuses an array with gaps, or in another order than C's.
  void require_contiguous() const;
  void require_on_host() const;
  /// Refuses all but integers. They may lie in any layout.
  [[nodiscard]] std::vector<std::int64_t> integers() const;

  std::byte* data = nullptr;
  std::size_t size = 0;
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
  void through_dlpack(nb::handle object);
  [[nodiscard]] bool is_contiguous() const noexcept;
  template <class Integer>
  void gather(const std::byte* from, std::size_t axis, std::vector<std::int64_t>& to) const;

  const char* role_;
  View view_;
  nb::object capsule_;
  Kind kind_ = Kind::other;
  std::int64_t item_size_ = 1;
  std::size_t dimensions_ = 0;
  const std::int64_t* shape_ = nullptr;
  const std::int64_t* strides_ = nullptr;  // Null: contiguous.
  std::int64_t stride_unit_ = 1;           // In bytes.
};

/// A copy of a few bytes in host memory, such as a key or a header.
std::string copy_of(nb::handle object, const char* role);

/// Page numbers from an array or tensor of integers, or from any sequence of them.
std::vector<std::int64_t> indices_of(nb::handle object);

/// The stream that an `after=` argument names, unless it is known to be idle.
Stream stream_of(nb::handle after);

}  // namespace weft::python
