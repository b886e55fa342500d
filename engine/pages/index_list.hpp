// A caller's indices, checked and narrowed to the 32 bits that a kernel reads, in one pass.
#pragma once

#include <weft/page_table.hpp>

#include "engine/gpu/gpus.hpp"
#include "engine/memory/internals.hpp"
#include "engine/memory/key.hpp"

namespace weft::detail {

/// Reads `Indices` of any width.
class IndexView {
 public:
  explicit IndexView(const Indices& indices) noexcept
      : data_(static_cast<const std::byte*>(Internals::data(indices))),
        size_(indices.size()),
        is_wide_(Internals::is_wide(indices)),
        is_signed_(Internals::is_signed(indices)) {}

  [[nodiscard]] const std::byte* data() const noexcept { return data_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] bool is_wide() const noexcept { return is_wide_; }
  [[nodiscard]] IndexView part(std::size_t first, std::size_t count) const noexcept {
    IndexView view = *this;
    view.data_ += first * (is_wide_ ? 8 : 4);
    view.size_ = count;
    return view;
  }

  /// A negative index becomes one that is too large.
  std::uint64_t operator[](std::size_t position) const noexcept {
    if (is_wide_) return load<std::uint64_t>(position);
    return is_signed_ ? static_cast<std::uint64_t>(load<std::int32_t>(position)) : load<std::uint32_t>(position);
  }
  template <class Index>
  [[nodiscard]] Index load(std::size_t position) const noexcept {
    Index index = 0;
    std::memcpy(&index, data_ + position * sizeof index, sizeof index);
    return index;
  }
  /// The index as the caller wrote it.
  [[nodiscard]] std::string text(std::size_t position) const;
  /// Whether each index is `distance` more than the one at its position in `other`, a part of the same list.
  [[nodiscard]] bool is_shifted(const IndexView& other, std::uint64_t distance) const noexcept;

 private:
  const std::byte* data_;
  std::size_t size_;
  bool is_wide_;
  bool is_signed_;
};

class IndexList {
 public:
  /// No index reaches this.
  static constexpr std::uint64_t limit = INT32_MAX;

  IndexList() = default;
  /// Uninitialised. A long list for memory on a GPU is pinned, so that a kernel can read it where it lies.
  IndexList(std::size_t size, Location location);

  /// Writes each index less `first`, and says whether all then lie below `count`. `first + count` is within the limit.
  [[nodiscard]] bool assign(const IndexView& indices, std::uint64_t first, std::uint64_t count) noexcept;

  [[nodiscard]] bool is_pinned() const noexcept { return pinned_.data() != nullptr; }
  [[nodiscard]] std::span<std::uint32_t> words() const noexcept {
    return {reinterpret_cast<std::uint32_t*>(is_pinned() ? pinned_.data() : plain_.data()), size_};
  }

 private:
  Block plain_;
  PinnedBlock pinned_;
  std::size_t size_ = 0;
};

}  // namespace weft::detail
