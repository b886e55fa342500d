// Page tables: one side of a paged transfer, described once, with no memory per page.
#pragma once

#include <weft/buffer.hpp>

#include <concepts>
#include <initializer_list>
#include <vector>

namespace weft {

/// A view of page numbers: any contiguous range of 32-bit or 64-bit integers.
class Indices {
 public:
  template <detail::PlainRange Range, class Index = std::remove_const_t<detail::ElementOf<const Range>>>
    requires(std::integral<Index> && (sizeof(Index) == 4 || sizeof(Index) == 8))
  Indices(const Range& range) noexcept
      : data_(std::data(range)), size_(std::size(range)), wide_(sizeof(Index) == 8), signed_(std::is_signed_v<Index>) {}

  [[nodiscard]] std::size_t size() const noexcept { return size_; }

 private:
  friend detail::Internals;
  // Read through `Internals`, which some compilers cannot see.
  [[maybe_unused]] const void* data_;
  std::size_t size_;
  [[maybe_unused]] bool wide_;
  [[maybe_unused]] bool signed_;
};

template <class SliceType>
class BasicPageTable;

/// Chosen pages of a table: a view of both, which needs to last only for the call that it is passed to.
template <class SliceType>
struct BasicPages {
  const BasicPageTable<SliceType>* table;
  Indices indices;
};

/// Pages are numbered from 0 through all runs, in the order that the runs were added.
template <class SliceType>
class BasicPageTable {
 public:
  BasicPageTable() = default;
  /// As many pages as fit in `memory`, back to back.
  BasicPageTable(const SliceType& memory, std::size_t page_size) {
    add(memory, page_size, page_size, page_size == 0 ? 0 : memory.size() / page_size);
  }

  /// Adds `count` pages: the first at the start of `memory`, each next one `stride` bytes on.
  /// Throws if they overlap, do not fit in `memory`, or lie in another kind of memory than the earlier runs.
  BasicPageTable& add(const SliceType& memory, std::size_t page_size, std::size_t stride, std::size_t count);

  /// The number of pages.
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  BasicPages<SliceType> operator[](Indices indices) const noexcept { return {this, indices}; }

 private:
  friend detail::Internals;
  struct Run {
    SliceType memory;
    std::size_t page_size;
    std::size_t stride;
    std::size_t first_page;
    std::size_t count;
  };
  std::vector<Run> runs_;
  std::size_t size_ = 0;
};

extern template class BasicPageTable<Slice>;
extern template class BasicPageTable<RemoteSlice>;

/// One local table serves all peers.
using PageTable = BasicPageTable<Slice>;
using RemotePageTable = BasicPageTable<RemoteSlice>;
using Pages = BasicPages<Slice>;
using RemotePages = BasicPages<RemoteSlice>;

}  // namespace weft
