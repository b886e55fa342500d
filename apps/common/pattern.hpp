// Test content that depends on a seed and on position, so that stale, shifted and misplaced bytes all show.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace weft::apps {

/// A hash, for seeds. The same on every host.
std::uint64_t scramble(std::uint64_t value);

void write_pattern(std::span<std::byte> bytes, std::uint64_t seed);

/// The offset of the first byte that `write_pattern` would not have written.
std::optional<std::size_t> first_wrong_byte(std::span<const std::byte> bytes, std::uint64_t seed);

/// The numbers below `count`, in an order that depends on `seed` alone, which `std::shuffle` does not promise.
std::vector<std::uint32_t> shuffled(std::size_t count, std::uint64_t seed);

}  // namespace weft::apps
