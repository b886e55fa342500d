// A caller's indices, checked and narrowed to the 32 bits that a kernel reads, in one pass.
#pragma once

#include <weft/page_table.hpp>

#include <optional>

#include "engine/gpu/gpus.hpp"
#include "engine/memory/internals.hpp"
#include "engine/memory/key.hpp"

namespace weft::detail {

/// Building a list of this length takes 10 GB, so a longer one is taken for a mistake.
inline constexpr std::size_t longest_list = std::size_t{1} << 27U;
Error list_too_long(std::size_t length, const char* items);

/// Reads `Indices` of any width.
class IndexView {
 public:
  explicit IndexView(const Indices& indices) noexcept
      : data_(static_cast<const std::byte*>(Internals::data(indices))),
        size_(indices.size()),
        is_wide_(Internals::is_wide(indices)),
        is_signed_(Internals::is_signed(indices)),
        array_(Internals::state(indices)) {}

  [[nodiscard]] const std::byte* data() const noexcept { return data_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] bool is_wide() const noexcept { return is_wide_; }
  [[nodiscard]] bool is_signed() const noexcept { return is_signed_; }
  /// The storage of the `IndexArray` that this is all of, or null.
  [[nodiscard]] Counted* array() const noexcept { return array_; }
  /// Whether it can be read, and is not too long.
  [[nodiscard]] Error check() const;
  [[nodiscard]] IndexView part(std::size_t first, std::size_t count) const noexcept {
    IndexView view = *this;
    view.data_ += first * (is_wide_ ? 8 : 4);
    view.size_ = count;
    if (count != size_) view.array_ = nullptr;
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
  Counted* array_;
};

/// The memory of an `IndexList` or an `IndexArray`. Once it is shared, nobody changes it.
class IndexStorage final : public Counted {
 public:
  /// Uninitialised. A long list for a GPU is pinned, so that a kernel can read it where it lies.
  IndexStorage(std::size_t count, Location reader);

  [[nodiscard]] std::span<std::uint32_t> words() const noexcept {
    return {reinterpret_cast<std::uint32_t*>(is_pinned() ? pinned_.data() : plain_.data()), size_};
  }
  [[nodiscard]] bool is_pinned() const noexcept { return pinned_.data() != nullptr; }
  /// Writes each index less `first`, and sets `highest`.
  void assign(const IndexView& indices, std::uint64_t first) noexcept;

  /// At or above `IndexList::limit` if an index was negative, or did not fit.
  std::uint64_t highest = 0;
  /// For an `IndexArray` with such an index, all of them as they were given.
  PoolVector<std::uint64_t> unfit;
  bool is_signed = false;

 private:
  Block plain_;
  PinnedBlock pinned_;
  std::size_t size_;
};

/// The indices of one loop of a grid.
class IndexList {
 public:
  /// No index reaches this.
  static constexpr std::uint64_t limit = INT32_MAX;

  IndexList() = default;
  /// Each index less `first`, if all then lie below `count`. `first + count` is within the limit.
  static std::optional<IndexList> checked(const IndexView& indices, std::uint64_t first, std::uint64_t count,
                                          Location reader);
  /// Entry n is `entry_at(n)`.
  template <class EntryAt>
  IndexList(std::size_t count, Location reader, EntryAt entry_at) : storage_(new IndexStorage{count, reader}) {
    for (std::size_t at = 0; at < count; ++at) storage_->words()[at] = entry_at(at);
  }

  [[nodiscard]] bool is_pinned() const noexcept { return storage_ && storage_->is_pinned(); }
  [[nodiscard]] std::span<const std::uint32_t> words() const noexcept {
    return storage_ ? storage_->words() : std::span<std::uint32_t>{};
  }

 private:
  Ref<IndexStorage> storage_;
};

}  // namespace weft::detail
