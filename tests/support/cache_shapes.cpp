// The model finds each head of each token by plain arithmetic, and shares no code with the library.
#include "support/cache_shapes.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

namespace weft::test {
namespace {

constexpr std::string_view cache_letters = "LKBTH";
using CachePlace = std::array<std::size_t, cache_letters.size()>;

CachePlace sizes_of(const Handover& handover, const CacheSide& side) {
  return {handover.layers, 2, side.blocks, side.block_tokens, side.heads};
}

std::string_view before_bar(const CacheSide& side) {
  return std::string_view{side.layout}.substr(0, side.layout.find('|'));
}
std::string_view after_bar(const CacheSide& side) {
  return std::string_view{side.layout}.substr(side.layout.find('|') + 1);
}

std::size_t count_of(std::string_view letters, const CachePlace& sizes) {
  std::size_t count = 1;
  for (const char letter : letters) count *= sizes[cache_letters.find(letter)];
  return count;
}

std::size_t number_of(std::string_view letters, const CachePlace& sizes, const CachePlace& place) {
  std::size_t number = 0;
  for (const char letter : letters)
    number = number * sizes[cache_letters.find(letter)] + place[cache_letters.find(letter)];
  return number;
}

}  // namespace

std::size_t Handover::tensor_count(const CacheSide& side) const {
  return count_of(before_bar(side), sizes_of(*this, side));
}

std::size_t Handover::tensor_size(const CacheSide& side) const {
  return count_of(after_bar(side), sizes_of(*this, side)) * head_size;
}

std::vector<Dimension> Handover::dimensions(const CacheSide& side) const {
  constexpr std::array names{"layer", "kv", "block", "token", "head"};
  std::vector<Dimension> all;
  for (const char letter : after_bar(side))
    all.push_back({names[cache_letters.find(letter)], sizes_of(*this, side)[cache_letters.find(letter)]});
  return all;
}

std::vector<Bytes> Handover::expected(const CacheSide& from, const CacheSide& to) const {
  std::vector<Bytes> tensors(tensor_count(to), Bytes(tensor_size(to)));
  const std::size_t tokens = from.chosen_blocks.size() * from.block_tokens, heads = from.chosen_heads.count;
  for (std::size_t item = 0; item < layers * 2 * tokens * heads; ++item) {
    const auto locate = [&](const CacheSide& side) {
      const std::size_t token = item / heads % tokens, plane = item / heads / tokens;
      const CachePlace place{plane / 2, plane % 2,
                             static_cast<std::size_t>(side.chosen_blocks[token / side.block_tokens]),
                             token % side.block_tokens, side.chosen_heads.first + item % heads};
      const CachePlace sizes = sizes_of(*this, side);
      return std::pair{number_of(before_bar(side), sizes, place), number_of(after_bar(side), sizes, place) * head_size};
    };
    const auto [source, source_offset] = locate(from);
    const auto [target, target_offset] = locate(to);
    fill(std::span{tensors[target]}.subspan(target_offset, head_size), source + 1, source_offset);
  }
  return tensors;
}

std::vector<std::int32_t> some_blocks(std::size_t count, std::size_t among, unsigned seed) {
  std::vector<std::int32_t> blocks(among);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::ranges::shuffle(blocks, std::mt19937{seed});
  blocks.resize(count);
  return blocks;
}

std::vector<Handover> all_handovers() {
  const auto side = [](const char* layout, std::size_t chosen, std::size_t tokens, std::size_t heads,
                       IndexRange taken) {
    return CacheSide{layout, chosen + 5, tokens, heads, some_blocks(chosen, chosen + 5, layout[2] + heads + tokens),
                     taken};
  };
  return {
      {"alike", 3, 64, side("L|KBTH", 6, 4, 2, {0, 2}), side("L|KBTH", 6, 4, 2, {0, 2})},
      {"blocks outside K and V", 3, 64, side("L|KBTH", 6, 4, 2, {0, 2}), side("L|BKTH", 6, 4, 2, {0, 2})},
      {"heads outside tokens", 2, 48, side("L|KBTH", 5, 4, 3, {0, 3}), side("L|BKHT", 5, 4, 3, {0, 3})},
      {"blocks twice as large", 3, 64, side("L|BKTH", 8, 4, 2, {0, 2}), side("L|BKTH", 4, 8, 2, {0, 2})},
      {"blocks of 4 and of 6", 2, 128, side("L|KBHT", 9, 4, 2, {0, 2}), side("L|KBHT", 6, 6, 2, {0, 2})},
      {"half of the heads", 3, 32, side("L|KBTH", 6, 4, 4, {2, 2}), side("L|KBTH", 6, 4, 2, {0, 2})},
      {"K and V apart, and all in one", 3, 64, side("LK|BTH", 6, 4, 2, {0, 2}), side("|BLKTH", 6, 4, 2, {0, 2})},
      {"all differs, at odd sizes", 2, 37, side("L|KBHT", 6, 2, 3, {1, 2}), side("LK|BTH", 4, 3, 5, {3, 2})},
      {"pages above a kernel's tile", 2, 4100, side("L|KBTH", 5, 4, 3, {0, 3}), side("L|BKTH", 5, 4, 3, {0, 3})},
      {"lists too long for a kernel's arguments", 2, 16, side("L|KBTH", 900, 1, 1, {0, 1}),
       side("L|KBTH", 900, 1, 1, {0, 1})},
      {"more pages than a batch", 2, 16, side("L|KBTH", 2100, 4, 2, {0, 2}), side("L|KBHT", 2100, 4, 3, {1, 2})},
      {"a list of layers, and a pool of larger blocks", 3, 64, side("L|KBTH", 8, 4, 2, {0, 2}),
       side("|BLKTH", 4, 8, 2, {0, 2})},
      {"more tensors than fit a kernel's arguments", 110, 16, side("LK|BTH", 3, 1, 1, {0, 1}),
       side("LK|BTH", 3, 1, 1, {0, 1})},
  };
}

}  // namespace weft::test
