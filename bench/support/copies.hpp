// Ways to copy that owe nothing to Weft.
#pragma once

#include <cstddef>

namespace weft::bench {

inline constexpr std::size_t KiB = 1024, MiB = 1024 * KiB, cache_line = 64;

using Copy = void (*)(std::byte* to, const std::byte* from, std::size_t size);
void copy_plain(std::byte* to, const std::byte* from, std::size_t size);
/// Writes past the caches. Null on a processor without AVX2.
Copy streaming_copy();

}  // namespace weft::bench
