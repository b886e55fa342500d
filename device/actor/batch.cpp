// Combining writes and additions.
#include "device/actor/batch.hpp"

#include <bit>

#include "engine/copy.hpp"

namespace weft::detail::cuda {

void Batch::Page::mark(std::size_t from, std::size_t to) noexcept {
  while (from < to) {
    const std::size_t count = std::min(to - from, 64 - from % 64);
    written[from / 64] |= ~std::uint64_t{0} >> (64 - count) << (from % 64);
    from += count;
  }
}

std::size_t Batch::Page::next(std::size_t from, bool is_written) const noexcept {
  for (; from < page_size; from += 64 - from % 64) {
    const std::uint64_t bits = (is_written ? written[from / 64] : ~written[from / 64]) >> (from % 64);
    if (bits != 0) return from + static_cast<std::size_t>(std::countr_zero(bits));
  }
  return page_size;
}

std::size_t Batch::page_for(std::uint32_t key, std::uint64_t number) {
  std::size_t slot = ((number + (std::uint64_t{key} << 40U)) * 0x9e3779b97f4a7c15U >> 40U) % slots_.size();
  for (; slots_[slot] != 0; slot = (slot + 1) % slots_.size()) {
    const std::size_t index = slots_[slot] - 1U;
    if (pages_[index].number == number && pages_[index].key == key) return index;
  }
  order_.push_back(static_cast<std::uint16_t>(pages_.size()));
  pages_.push_back({key, static_cast<std::uint16_t>(slot), number, {}});
  slots_[slot] = static_cast<std::uint16_t>(pages_.size());
  return pages_.size() - 1;
}

bool Batch::covers_a_counter(std::uint32_t key, std::uint64_t offset, std::uint64_t size) const noexcept {
  if (key >= counter_spans_.size() || offset >= counter_spans_[key].second ||
      offset + size <= counter_spans_[key].first)
    return false;
  return std::ranges::any_of(additions_, [&](const Addition& addition) {
    return addition.key == key && offset < addition.offset + sizeof addition.amount && addition.offset < offset + size;
  });
}

bool Batch::try_write(std::uint32_t key, std::uint64_t offset, Bytes bytes) {
  // The additions follow all the writes, so a write over an earlier one's word would come too soon.
  if (pages_.size() + bytes.size() / page_size + 2 > max_pages || covers_a_counter(key, offset, bytes.size()))
    return false;
  while (!bytes.empty()) {
    const std::size_t index = page_for(key, offset / page_size);
    const std::size_t from = offset % page_size;
    const std::size_t size = std::min(bytes.size(), page_size - from);
    copy_payload(data_.data() + index * page_size + from, bytes.data(), size);
    pages_[index].mark(from, from + size);
    bytes = bytes.subspan(size);
    offset += size;
  }
  return true;
}

bool Batch::try_add(const Addition& addition, std::uint32_t& place) {
  const Word word{addition.key, addition.offset};
  if (const auto last = last_addition_.find(word); last != last_addition_.end() && last->second >= place) {
    place = last->second;
    additions_[place].amount += addition.amount;
    return true;
  }
  if (additions_.size() == max_additions) return false;
  place = last_addition_[word] = static_cast<std::uint32_t>(additions_.size());
  additions_.push_back(addition);
  if (addition.key >= counter_spans_.size()) counter_spans_.resize(addition.key + 1, {UINT64_MAX, 0});
  auto& [first, end] = counter_spans_[addition.key];
  first = std::min(first, addition.offset);
  end = std::max(end, addition.offset + sizeof addition.amount);
  return true;
}

void Batch::clear() noexcept {
  for (const Page& page : pages_) slots_[page.slot] = 0;
  pages_.clear();
  order_.clear();
  if (!additions_.empty()) last_addition_.clear();
  additions_.clear();
  counter_spans_.clear();
}

}  // namespace weft::detail::cuda
