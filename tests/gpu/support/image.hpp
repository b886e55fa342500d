// What a destination must hold after a transfer, guard bytes included, and how it differs from that.
#pragma once

#include "support/transfer.hpp"

namespace weft::test {

/// Zeroes, but for the pieces, which come from the pattern for `seed` on the side that `verb` takes them from.
Bytes image_after(Verb verb, const Layout& layout, std::uint64_t seed, std::size_t size);

::testing::AssertionResult equal(std::span<const std::byte> found, std::span<const std::byte> wanted);
/// For a transfer that was cut short: each byte is right, or still zero.
::testing::AssertionResult partly_equal(std::span<const std::byte> found, std::span<const std::byte> wanted);

}  // namespace weft::test
