// What kernels have posted for one peer since the last batch left: writes, and then additions to counters.
//
// The writes of a transfer land in no order, but those of a channel must. So they are made here first, in their order,
// on copies of the pages that they touch. What is sent is the outcome, in which neighbours have joined.
#pragma once

#include <bit>
#include <unordered_map>

#include "engine/copy.hpp"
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
  bool try_write(std::uint32_t key, std::uint64_t offset, Bytes bytes) {
    // The fast path: a few bytes, on the page of the write before.
    const std::size_t from = offset % page_size;
    if (last_ == nullptr || last_->number != offset / page_size || last_->key != key ||
        bytes.size() - 1 >= 64 - from % 64 || !additions_.empty()) {
      return try_write_anywhere(key, offset, bytes);
    }
    copy_payload(last_data_ + from, bytes.data(), bytes.size());
    last_->written[from / 64] |= bits(from % 64, bytes.size());
    return true;
  }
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
      std::byte* const data = data_.data() + index * page_size;
      for (std::size_t word = 0; word < page.written.size(); ++word) {
        for (std::uint64_t left = page.written[word]; left != 0;) {
          const auto first = static_cast<std::size_t>(std::countr_zero(left));
          const auto size = static_cast<std::size_t>(std::countr_one(left >> first));
          const std::size_t from = 64 * word + first;
          visit(page.key, Segment{data + from, page.number * page_size + from, size});
          left &= ~bits(first, size);
        }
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
  };
  struct Word {
    std::uint32_t key;
    std::uint64_t offset;
    friend bool operator==(const Word&, const Word&) = default;
    std::size_t operator()(const Word& word) const noexcept { return word.offset + word.key * 0x9e3779b9U; }
  };

  /// `count` is 1 to 64.
  static std::uint64_t bits(std::size_t first, std::size_t count) noexcept {
    return ~std::uint64_t{0} >> (64 - count) << first;
  }
  bool try_write_anywhere(std::uint32_t key, std::uint64_t offset, Bytes bytes);
  std::size_t page_for(std::uint32_t key, std::uint64_t number);
  [[nodiscard]] bool covers_a_counter(std::uint32_t key, std::uint64_t offset, std::uint64_t size) const noexcept;

  Mapping data_ = Mapping::anonymous(page_size * max_pages);
  PoolVector<Page> pages_;
  Page* last_ = nullptr;
  std::byte* last_data_ = nullptr;
  PoolVector<std::uint16_t> order_;
  std::array<std::uint16_t, 2 * max_pages> slots_{};  // A hash table of page indices, plus one.

  PoolVector<Addition> additions_;
  std::unordered_map<Word, std::uint32_t, Word, std::equal_to<>, PoolAllocator<std::pair<const Word, std::uint32_t>>>
      last_addition_;
  /// For each key, the offsets that its counters lie between.
  PoolVector<std::pair<std::uint64_t, std::uint64_t>> counter_spans_;
};

}  // namespace weft::detail::cuda
