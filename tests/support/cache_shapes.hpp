// KV caches in the layouts that engines use, and handovers between them, with a plain model of where each byte belongs.
#pragma once

#include "support/pattern.hpp"

#include <weft/weft.hpp>

#include <ostream>
#include <string>

namespace weft::test {

/// One side of a handover: a cache, and the blocks and heads that it gives or takes.
struct CacheSide {
  /// The dimensions in memory, outermost first, as letters: Layer, Kv, Block, Token and Head. Those before the bar
  /// choose the tensor.
  std::string layout;
  std::size_t blocks;
  std::size_t block_tokens;
  std::size_t heads;
  std::vector<std::int32_t> chosen_blocks;
  IndexRange chosen_heads;
};

struct Handover {
  std::string name;
  std::size_t layers;
  std::size_t head_size;  ///< In bytes.
  CacheSide local;
  CacheSide remote;

  [[nodiscard]] std::size_t tensor_count(const CacheSide& side) const;
  [[nodiscard]] std::size_t tensor_size(const CacheSide& side) const;
  [[nodiscard]] std::vector<Dimension> dimensions(const CacheSide& side) const;
  /// What the tensors of `to`, which were zero, must hold afterwards. Tensor n of `from` has the pattern for n + 1.
  [[nodiscard]] std::vector<Bytes> expected(const CacheSide& from, const CacheSide& to) const;
};
inline std::ostream& operator<<(std::ostream& stream, const Handover& handover) { return stream << handover.name; }

template <class SliceType>
BasicPages<SliceType> chosen_in(const BasicPageTable<SliceType>& table, const CacheSide& side) {
  return table.select("block", side.chosen_blocks).select("head", side.chosen_heads);
}

/// `count` different numbers below `among`, in an order that depends on `seed`.
std::vector<std::int32_t> some_blocks(std::size_t count, std::size_t among, unsigned seed);

/// Sides that are alike, and sides that differ in layout, block size, tensor-parallel width, and all of these.
std::vector<Handover> all_handovers();

}  // namespace weft::test
