// Page tables: one side of a paged transfer, described once, with no memory per page.
#pragma once

#include <weft/buffer.hpp>

#include <concepts>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace weft {
namespace detail {
struct TableState;
}

class IndexArray;

/// A view of page numbers: any contiguous range of 32-bit or 64-bit integers.
class Indices {
 public:
  Indices() = default;
  template <detail::PlainRange Range, class Index = std::remove_const_t<detail::ElementOf<const Range>>>
    requires(std::integral<Index> && (sizeof(Index) == 4 || sizeof(Index) == 8))
  Indices(const Range& range) noexcept
      : data_(std::data(range)), size_(std::size(range)), wide_(sizeof(Index) == 8), signed_(std::is_signed_v<Index>) {}
  Indices(const IndexArray& array) noexcept;

  [[nodiscard]] std::size_t size() const noexcept { return size_; }

 private:
  friend detail::Internals;
  // Read through `Internals`, which some compilers cannot see.
  [[maybe_unused]] const void* data_ = nullptr;
  std::size_t size_ = 0;
  [[maybe_unused]] bool wide_ = false;
  [[maybe_unused]] bool signed_ = false;
  [[maybe_unused]] detail::Counted* state_ = nullptr;  // Of an `IndexArray`.
};

/// A copy of indices in the form that kernels read. A transfer that is given one spends no time on each index.
class IndexArray {
 public:
  IndexArray() = default;
  /// Throws if they are not in host memory.
  explicit IndexArray(Indices indices);

  [[nodiscard]] std::size_t size() const noexcept { return Indices{*this}.size(); }

 private:
  friend Indices;
  detail::Ref<detail::Counted> state_;
};

/// One dimension of a cache's tensors, such as "kv", "block", "token" or "head".
struct Dimension {
  std::string name;  ///< Up to 32 letters, digits and underscores.
  std::size_t size = 0;
  std::size_t stride = 0;  ///< In bytes. 0 means just enough for the dimension that follows, or for a page.
};

/// `count` indices in a row.
struct IndexRange {
  std::size_t first = 0;
  std::size_t count = 0;
};

/// What `select` takes of one dimension: a list of indices, a range, or one index. It is a view of the name and list.
class PageChoice {
 public:
  PageChoice() = default;
  PageChoice(std::string_view dimension, Indices indices) noexcept
      : dimension_(dimension), indices_(indices), is_list_(true) {}
  PageChoice(std::string_view dimension, IndexRange range) noexcept : dimension_(dimension), range_(range) {}
  PageChoice(std::string_view dimension, std::integral auto index) noexcept
      : dimension_(dimension), range_{static_cast<std::size_t>(index), 1} {}

 private:
  friend detail::Internals;
  [[maybe_unused]] std::string_view dimension_;
  [[maybe_unused]] Indices indices_;
  [[maybe_unused]] IndexRange range_;
  [[maybe_unused]] bool is_list_ = false;
};

namespace detail {
/// The arguments of one `select`.
struct Choices {
  static constexpr std::size_t capacity = 8;  ///< A table's dimensions, with "tensor".

  void add(const PageChoice& choice) noexcept {
    if (size < capacity) items[size] = choice;
    ++size;
  }

  bool is_set = false;
  std::size_t size = 0;  ///< Above the capacity if the caller gave too many.
  std::array<PageChoice, capacity> items{};
};
}  // namespace detail

template <class SliceType>
class BasicPageTable;

/// Chosen pages of a table: a view of it and of the indices, which need to last only for the call that it is passed to.
template <class SliceType>
struct BasicPages {
  /// After `select`, chooses from one more dimension. `which` is as in a `PageChoice`.
  [[nodiscard]] BasicPages select(std::string_view dimension, const auto& which) const noexcept {
    BasicPages narrower = *this;
    narrower.detail_choices.add({dimension, which});
    return narrower;
  }

  const BasicPageTable<SliceType>* table;
  Indices indices;
  detail::Choices detail_choices{};  ///< Not part of the API.
};

/// Where the pages of a cache lie. Copies are cheap, and any thread may use one that nobody is adding to.
///
/// A table with dimensions describes many tensors of one shape, and `select` chooses from it. A table of runs numbers
/// its pages from 0 through all runs, in the order that they were added, and `[]` chooses from it too.
template <class SliceType>
class BasicPageTable {
 public:
  BasicPageTable() = default;
  /// One run of as many pages as fit in `memory`, back to back.
  BasicPageTable(const SliceType& memory, std::size_t page_size) {
    add(memory, page_size, page_size, page_size == 0 ? 0 : memory.size() / page_size);
  }

  /// Each of `tensors` has these `dimensions`, and a page of `page_size` bytes for each combination of their indices.
  /// The tensors themselves make the first dimension, "tensor".
  /// Throws if pages overlap or do not fit in a tensor, or if the tensors lie in different kinds of memory.
  BasicPageTable(std::span<const SliceType> tensors, std::vector<Dimension> dimensions, std::size_t page_size);
  /// The same, for any range of regions.
  template <class Regions>
    requires(!std::convertible_to<const Regions&, std::span<const SliceType>> &&
             requires(const Regions& regions) { SliceType(*std::begin(regions)); })
  BasicPageTable(const Regions& tensors, std::vector<Dimension> dimensions, std::size_t page_size)
      : BasicPageTable(std::vector<SliceType>(std::begin(tensors), std::end(tensors)), std::move(dimensions),
                       page_size) {}
  /// The same, for one tensor.
  BasicPageTable(const SliceType& tensor, std::vector<Dimension> dimensions, std::size_t page_size)
      : BasicPageTable(std::span{&tensor, 1}, std::move(dimensions), page_size) {}

  /// Adds a run of `count` pages: the first at the start of `memory`, each next one `stride` bytes on.
  /// Throws if they overlap, do not fit in `memory`, or lie in another kind of memory than the earlier runs.
  BasicPageTable& add(const SliceType& memory, std::size_t page_size, std::size_t stride, std::size_t count);

  /// The number of pages.
  [[nodiscard]] std::size_t size() const noexcept;
  /// If not, it is a table of runs.
  [[nodiscard]] bool has_dimensions() const noexcept;
  /// What `select` chooses from. Runs have two: "tensor", and "page", which is as long as the shortest run.
  [[nodiscard]] std::vector<Dimension> dimensions() const;

  /// Chooses from the named dimensions, and takes the others whole. Each index is checked against its own dimension.
  ///
  /// In a transfer, dimensions that have the same name and as many chosen indices on both sides pair up, whatever their
  /// order and strides. What is left of each side moves as one run of bytes, in the order of its dimensions.
  [[nodiscard]] BasicPages<SliceType> select(std::span<const PageChoice> choices = {}) const noexcept {
    BasicPages<SliceType> pages{this, {}, {.is_set = true}};
    for (const PageChoice& choice : choices) pages.detail_choices.add(choice);
    return pages;
  }
  [[nodiscard]] BasicPages<SliceType> select(std::initializer_list<PageChoice> choices) const noexcept {
    return select(std::span{choices.begin(), choices.size()});
  }
  [[nodiscard]] BasicPages<SliceType> select(std::string_view dimension, const auto& which) const noexcept {
    return select().select(dimension, which);
  }
  /// Chooses by page number, from a table of runs.
  BasicPages<SliceType> operator[](Indices indices) const noexcept { return {this, indices}; }

  /// The whole table with the keys of its regions, for a peer's `Context::import_table`. Throws if one was released.
  [[nodiscard]] std::vector<std::byte> key() const
    requires std::same_as<SliceType, Slice>;

 private:
  friend detail::Internals;
  std::shared_ptr<detail::TableState> state_;
};

extern template class BasicPageTable<Slice>;
extern template class BasicPageTable<RemoteSlice>;

/// One local table serves all peers.
using PageTable = BasicPageTable<Slice>;
using RemotePageTable = BasicPageTable<RemoteSlice>;
using Pages = BasicPages<Slice>;
using RemotePages = BasicPages<RemoteSlice>;

/// One part of a transfer that takes several tables. Its two sides hold equally many bytes.
struct PagePair {
  PagePair(const Pages& local_pages, const RemotePages& remote_pages) noexcept
      : local(local_pages), remote(remote_pages) {}
  Pages local;
  RemotePages remote;
};

/// One key for the scattered pages of a request, which its owner can take back. Dropping it revokes it without waiting.
class PageGrant {
 public:
  PageGrant() = default;
  /// Throws if an index is bad, or if `access` exceeds the rights of a region.
  PageGrant(const Pages& pages, Access access);
  PageGrant(PageGrant&&) noexcept = default;
  PageGrant& operator=(PageGrant&&) noexcept = default;
  ~PageGrant() = default;

  /// For `Context::import_table`. The importer sees the granted pages as a whole table, with indices from 0.
  [[nodiscard]] std::vector<std::byte> key() const&;
  [[nodiscard]] std::vector<std::byte> key() const&& = delete;  ///< As in `Grant`.
  /// As `Grant::revoke`, for all the pages.
  Future<void> revoke();

 private:
  detail::Ref<detail::Counted> state_;
};

}  // namespace weft
