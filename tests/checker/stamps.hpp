// Bytes that each tell which order wrote them. A byte that has strayed to another place tells of a random one.
#pragma once

#include "checker/orders.hpp"

#include <span>

namespace weft::checker {

inline constexpr std::size_t largest_block = std::size_t{1} << 20U;

/// `bytes` are the pool's block number `block`, or a copy of it.
void stamp(std::span<std::byte> bytes, std::size_t block, Number number);
/// With `skips_zeroes`, a byte that is zero counts as never written. Otherwise a run of them is `wiped`.
Stamps stamps_in(std::span<const std::byte> bytes, std::size_t block, bool skips_zeroes = false);

}  // namespace weft::checker
