// The local bytes of an operation, as an argument: a region, a slice, or any contiguous range of plain values.
// A buffer is a view for one call. An operation keeps a region alive itself; other memory is the caller's to keep.
#pragma once

#include <weft/memory.hpp>

#include <iterator>
#include <string_view>
#include <type_traits>

namespace weft {
namespace detail {
template <class Range>
using ElementOf = std::remove_pointer_t<decltype(std::data(std::declval<Range&>()))>;

/// Pointers and views are not plain: their bytes would be sent, and not what they point to.
template <class T>
concept Plain = std::is_trivially_copyable_v<T> && !std::is_pointer_v<T> &&
                !std::ranges::enable_borrowed_range<std::remove_cv_t<T>>;

template <class Range>
concept PlainRange = requires(Range& range) { std::size(range); } && Plain<ElementOf<Range>>;
}  // namespace detail

/// Bytes to send. A string literal is a range too, and includes its final zero.
class ConstBuffer {
 public:
  ConstBuffer() = default;
  ConstBuffer(const void* data, std::size_t size) noexcept : data_(data), size_(size) {}
  template <detail::PlainRange Range>
  ConstBuffer(const Range& range) noexcept
      : ConstBuffer(std::data(range), std::size(range) * sizeof(detail::ElementOf<const Range>)) {}
  ConstBuffer(const Slice& slice) noexcept
      : region_(slice.detail_region()), offset_(slice.offset()), size_(slice.size()) {}
  ConstBuffer(const Region& region) noexcept : region_(region.state_.get()), size_(region.size()) {}

  [[nodiscard]] std::size_t size() const noexcept { return size_; }

 private:
  friend detail::Internals;
  [[maybe_unused]] const void* data_ = nullptr;  // Read through `Internals`, which some compilers cannot see.
  detail::Counted* region_ = nullptr;
  std::size_t offset_ = 0;
  std::size_t size_ = 0;
};

/// Room to receive into.
class MutableBuffer : public ConstBuffer {
 public:
  MutableBuffer() = default;
  MutableBuffer(void* data, std::size_t size) noexcept : ConstBuffer(data, size) {}
  template <detail::PlainRange Range>
    requires(!std::is_const_v<detail::ElementOf<Range>>)
  MutableBuffer(Range& range) noexcept : ConstBuffer(range) {}
  template <class T, std::size_t Extent>
    requires(!std::is_const_v<T>)
  MutableBuffer(std::span<T, Extent> span) noexcept : ConstBuffer(span) {}
  MutableBuffer(const Slice& slice) noexcept : ConstBuffer(slice) {}
  MutableBuffer(const Region& region) noexcept : ConstBuffer(region) {}
  MutableBuffer(Region& region) noexcept : ConstBuffer(std::as_const(region)) {}
};

}  // namespace weft
