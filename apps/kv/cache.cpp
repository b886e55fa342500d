// Host and GPU caches differ only in where the region comes from, and in how the processor gets at a page.
#include "kv/cache.hpp"

#include <stdexcept>

#include "common/pattern.hpp"

namespace weft::apps::kv {

Cache::Cache(const Context& context, std::size_t tokens, bool on_gpu)
    : block_count_(2 * ((tokens + page_tokens - 1) / page_tokens)), seeds_(layers * 2 * block_count_) {
  const std::size_t size = seeds_.size() * page_size;
  if (on_gpu) gpu_ = std::make_unique<GpuMemory>(size);
  region_ = gpu_ ? context.register_memory({gpu_->data(), size}) : context.allocate(size);
  for (std::size_t page = 0; page < seeds_.size(); ++page) fill(page);
  if (gpu_) gpu_->finish_copies();
}

Blocks Cache::pick_blocks(std::uint64_t seed) const {
  Blocks blocks = shuffled(block_count_, seed);
  blocks.resize(block_count_ / 2);
  return blocks;
}

std::vector<std::uint32_t> Cache::pages(std::size_t layer, const Blocks& blocks) const {
  std::vector<std::uint32_t> numbers;
  numbers.reserve(2 * blocks.size());
  for (const std::size_t tensor : {2 * layer, 2 * layer + 1}) {
    for (const std::uint32_t block : blocks)
      numbers.push_back(static_cast<std::uint32_t>(tensor * block_count_ + block));
  }
  return numbers;
}

void Cache::compute(std::size_t request, std::size_t layer, const Blocks& blocks) {
  expect(request, layer, blocks);
  for (const std::uint32_t page : pages(layer, blocks)) fill(page);
  if (gpu_) gpu_->finish_copies();
}

void Cache::verify(std::size_t request, std::size_t layer, const Blocks& blocks) {
  expect(request, layer, blocks);
  for (std::size_t page = 2 * layer * block_count_; page < 2 * (layer + 1) * block_count_; ++page) {
    const std::byte* content = region_.data() + page * page_size;
    if (gpu_) gpu_->copy(scratch_.data(), content, page_size);
    if (const auto wrong = first_wrong_byte({gpu_ ? scratch_.data() : content, page_size}, seeds_[page])) {
      throw std::runtime_error{"request " + std::to_string(request) + ", layer " + std::to_string(layer) + ": byte " +
                               std::to_string(*wrong) + " of page " + std::to_string(page) + " is wrong"};
    }
  }
}

void Cache::expect(std::size_t request, std::size_t layer, const Blocks& blocks) {
  std::uint64_t seed = (request * layers + layer + 1) << 32;
  for (const std::uint32_t page : pages(layer, blocks)) seeds_[page] = seed++;
}

void Cache::fill(std::size_t page) {
  std::byte* content = region_.data() + page * page_size;
  write_pattern({gpu_ ? scratch_.data() : content, page_size}, seeds_[page]);
  if (gpu_) gpu_->copy(content, scratch_.data(), page_size);
}

}  // namespace weft::apps::kv
