// Combining writes and additions.
#include "device/actor/batch.hpp"

namespace weft::detail::cuda {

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
    for (std::size_t at = from; at < from + size; at += 64 - at % 64)
      pages_[index].written[at / 64] |= bits(at % 64, std::min(from + size - at, 64 - at % 64));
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

void Batch::sort_pages() {
  std::ranges::sort(order_, {},
                    [&](std::uint16_t index) { return std::pair{pages_[index].key, pages_[index].number}; });
}

std::uint64_t Batch::append_segments(std::span<const std::uint16_t> indices, PoolVector<Segment>& segments) const {
  const std::size_t first_segment = segments.size();
  std::uint64_t bytes = 0;
  for (const std::uint16_t index : indices) {
    std::byte* data = data_.data() + index * page_size;
    std::uint64_t offset = pages_[index].number * page_size;
    for (const std::uint64_t written : pages_[index].written) {
      // The first and the last byte of each run.
      std::uint64_t firsts = written & ~(written << 1U);
      for (std::uint64_t lasts = written & ~(written >> 1U); firsts != 0; firsts &= firsts - 1, lasts &= lasts - 1) {
        const auto first = static_cast<std::uint64_t>(std::countr_zero(firsts));
        const std::uint64_t size = static_cast<std::uint64_t>(std::countr_zero(lasts)) + 1 - first;
        bytes += size;
        if (first != 0 || segments.size() == first_segment || !segments.back().try_append({data, offset, size}))
          segments.emplace_back(data + first, offset + first, size);
      }
      data += 64;
      offset += 64;
    }
  }
  return bytes;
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
