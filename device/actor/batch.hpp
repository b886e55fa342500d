// What kernels have posted for one peer since the last batch left: writes, and then additions to counters.
//
// The writes of a transfer land in no order, but those of a channel must. So they are made here first, in their order,
// on copies of the pages that they touch. What is sent is the outcome, in which neighbours have joined.
#pragma once

#include <bit>
#include <unordered_map>

#include "engine/memory/mapping.hpp"
#include "engine/support/copy.hpp"
#include "transports/api/chunk.hpp"

namespace weft::detail::cuda {

class Batch : Immovable {
 public:
  /// A place is an offset behind one of the list's keys.
  struct Addition {
    std::uint32_t key;
    std::uint64_t offset;
    std::uint64_t amount;
  };

  /// A quicker way for many writes of a few bytes, all of one size and through one key, while nothing else is done to
  /// the batch. It keeps the page of the last write at hand.
  class SmallWriter {
   public:
    SmallWriter(Batch& batch, std::uint32_t key, std::size_t size) noexcept
        : batch_(batch), key_(key), size_(size), mask_(bits(0, size)) {}

    bool try_write(std::uint64_t offset, const std::byte* bytes) {
      if (offset % 64 + size_ > 64 || (offset / page_size != number_ && !try_turn_to(offset / page_size))) return false;
      copy_payload(data_ + offset % page_size, bytes, size_);
      written_[offset % page_size / 64] |= mask_ << (offset % 64);
      return true;
    }

   private:
    bool try_turn_to(std::uint64_t number) {
      if (batch_.pages_.size() == max_pages || batch_.covers_a_counter(key_, number * page_size, page_size))
        return false;
      const std::size_t index = batch_.page_for(key_, number_ = number);
      data_ = batch_.data_.data() + index * page_size;
      written_ = batch_.pages_[index].written.data();
      return true;
    }

    Batch& batch_;
    std::uint32_t key_;
    std::size_t size_;
    std::uint64_t mask_;
    std::uint64_t number_ = UINT64_MAX;
    std::byte* data_ = nullptr;
    std::uint64_t* written_ = nullptr;
  };

  /// Each returns false, with nothing changed, if it has to go into the next batch.
  bool try_write(std::uint32_t key, std::uint64_t offset, Bytes bytes);
  /// It joins an earlier addition to that word, unless that would overtake the one at `place`, which is then updated.
  bool try_add(const Addition& addition, std::uint32_t& place);

  [[nodiscard]] bool empty() const noexcept { return pages_.empty() && additions_.empty(); }
  [[nodiscard]] std::span<const Addition> additions() const noexcept { return additions_; }
  /// Appends segments in the order of their places, and calls `on_key(key, first segment, bytes)` for each key.
  template <class OnKey>
  void list_writes(PoolVector<Segment>& segments, OnKey on_key) {
    sort_pages();
    for (auto first = order_.begin(); first != order_.end();) {
      const std::uint32_t key = pages_[*first].key;
      const auto end = std::find_if(first, order_.end(), [&](std::uint16_t index) { return pages_[index].key != key; });
      const std::size_t start = segments.size();
      on_key(key, start, append_segments({first, end}, segments));
      first = end;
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
  void sort_pages();
  /// Returns their bytes.
  std::uint64_t append_segments(std::span<const std::uint16_t> indices, PoolVector<Segment>& segments) const;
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
