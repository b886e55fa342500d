// What kernels have posted for one peer since the last batch left: writes, and then additions to counters.
//
// The writes of a transfer land in no order, but those of a channel must. So they are made here first, in their order,
// on copies of the pages that they touch. What is sent is the outcome, in which neighbours have joined.
#pragma once

#include <unordered_map>

#include "engine/memory/mapping.hpp"
#include "transports/chunk.hpp"

namespace weft::detail::cuda {

class Batch : Immovable {
 public:
  /// A place is an offset behind one of the list's keys.
  struct Addition {
    std::uint32_t key;
    std::uint64_t offset;
    std::uint64_t amount;
  };

  /// Each returns false, with nothing changed, if it has to go into the next batch.
  bool try_write(std::uint32_t key, std::uint64_t offset, Bytes bytes);
  /// It joins an earlier addition to that word, unless that would overtake the one at `place`, which is then updated.
  bool try_add(const Addition& addition, std::uint32_t& place);

  [[nodiscard]] bool empty() const noexcept { return pages_.empty() && additions_.empty(); }
  [[nodiscard]] std::span<const Addition> additions() const noexcept { return additions_; }
  /// Calls `visit(key, segment)` in the order of the places. Then nothing more may be written until `clear`.
  template <class Visit>
  void for_each_write(Visit visit) {
    std::ranges::sort(order_, {},
                      [&](std::uint16_t index) { return std::pair{pages_[index].key, pages_[index].number}; });
    for (const std::uint16_t index : order_) {
      const Page& page = pages_[index];
      for (std::size_t from = page.next(0, true); from != page_size;) {
        const std::size_t to = page.next(from, false);
        visit(page.key, Segment{data_.data() + index * page_size + from, page.number * page_size + from, to - from});
        from = page.next(to, true);
      }
    }
  }
  void clear() noexcept;

 private:
  static constexpr std::size_t page_size = 1024, max_pages = 2048, max_additions = 1024;

  struct Page {
    std::uint32_t key;
    std::uint16_t slot;
    std::uint64_t number;
    std::array<std::uint64_t, page_size / 64> written;

    void mark(std::size_t from, std::size_t to) noexcept;
    /// The first byte from there on that is written, or is not. `page_size` if there is none.
    [[nodiscard]] std::size_t next(std::size_t from, bool is_written) const noexcept;
  };
  struct Word {
    std::uint32_t key;
    std::uint64_t offset;
    friend bool operator==(const Word&, const Word&) = default;
    std::size_t operator()(const Word& word) const noexcept { return word.offset + word.key * 0x9e3779b9U; }
  };

  std::size_t page_for(std::uint32_t key, std::uint64_t number);
  [[nodiscard]] bool covers_a_counter(std::uint32_t key, std::uint64_t offset, std::uint64_t size) const noexcept;

  Mapping data_ = Mapping::anonymous(page_size * max_pages);
  PoolVector<Page> pages_;
  PoolVector<std::uint16_t> order_;
  std::array<std::uint16_t, 2 * max_pages> slots_{};  // A hash table of page indices, plus one.

  PoolVector<Addition> additions_;
  std::unordered_map<Word, std::uint32_t, Word, std::equal_to<>, PoolAllocator<std::pair<const Word, std::uint32_t>>>
      last_addition_;
  /// For each key, the offsets that its counters lie between.
  PoolVector<std::pair<std::uint64_t, std::uint64_t>> counter_spans_;
};

}  // namespace weft::detail::cuda
