// Bytes that show where they came from, so that a lost, repeated or misplaced piece fails a check.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace weft::test {

// NOLINTBEGIN(readability-identifier-naming): units keep their own spelling.
inline constexpr std::size_t KiB = 1024;
inline constexpr std::size_t MiB = 1024 * KiB;
inline constexpr std::size_t GiB = 1024 * MiB;
// NOLINTEND(readability-identifier-naming)

using Bytes = std::vector<std::byte>;

/// Writes the pattern for `seed`, from its byte number `start` on. No byte of a pattern is zero.
void fill(std::span<std::byte> bytes, std::uint64_t seed, std::size_t start = 0);
Bytes pattern(std::size_t size, std::uint64_t seed);
void clear(std::span<std::byte> bytes);

/// Each names the first byte that is wrong.
::testing::AssertionResult holds(std::span<const std::byte> bytes, std::uint64_t seed, std::size_t start = 0);
::testing::AssertionResult untouched(std::span<const std::byte> bytes);  ///< All zero, as new memory is.

/// An aligned 8-byte word that a worker may be changing.
std::uint64_t load_word(std::span<std::byte> bytes, std::size_t offset = 0);
void store_word(std::span<std::byte> bytes, std::size_t offset, std::uint64_t value);

}  // namespace weft::test
