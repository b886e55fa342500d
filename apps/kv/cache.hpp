// A paged KV cache in the shape of a real model, and the made-up content by which a hand-over is verified.
#pragma once

#include <weft/weft.hpp>

#include <cstdint>
#include <memory>
#include <vector>

#include "kv/gpu_memory.hpp"

namespace weft::apps::kv {

inline constexpr std::size_t layers = 32;
inline constexpr std::size_t heads = 8;
inline constexpr std::size_t head_size = 128;
inline constexpr std::size_t page_tokens = 16;
inline constexpr std::size_t bf16_size = 2;
inline constexpr std::size_t page_size = page_tokens * heads * head_size * bf16_size;
static_assert(page_size == 32 << 10);

/// For each 16 tokens of a request, the block that holds them. A block is a page of K and one of V in every layer.
using Blocks = std::vector<std::uint32_t>;

/// Laid out as [layer][K or V][block], with room for two requests.
class Cache {
 public:
  Cache(const Context& context, std::size_t tokens, bool on_gpu);

  [[nodiscard]] const Region& region() const { return region_; }
  /// Blocks for one request, scattered as in a cache that has long been in use.
  [[nodiscard]] Blocks pick_blocks(std::uint64_t seed) const;
  /// The page numbers of `blocks` in one layer: those of K, then those of V.
  [[nodiscard]] std::vector<std::uint32_t> pages(std::size_t layer, const Blocks& blocks) const;

  /// Stands in for the model, which would compute this layer.
  void compute(std::size_t request, std::size_t layer, const Blocks& blocks);
  /// Throws unless the layer holds what `compute` made for the request, and all its other pages are as they were.
  void verify(std::size_t request, std::size_t layer, const Blocks& blocks);

 private:
  void expect(std::size_t request, std::size_t layer, const Blocks& blocks);
  void fill(std::size_t page);

  std::size_t block_count_;
  std::vector<std::uint64_t> seeds_;  // Of the pattern that each page should hold.
  std::unique_ptr<GpuMemory> gpu_;
  Region region_;
  std::vector<std::byte> scratch_ = std::vector<std::byte>(page_size);
};

}  // namespace weft::apps::kv
