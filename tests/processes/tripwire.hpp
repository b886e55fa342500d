// Stops a process in the middle of a copy, which a signal from outside could do only by luck.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace weft::test {

/// Returns memory that holds the pattern for `seed`. The first access to its middle stops this process as SIGSTOP does,
/// and goes ahead when the process is continued. The memory lasts as long as the process, which can have only one.
std::span<std::byte> lay_tripwire(std::size_t size, std::uint64_t seed);
/// Its two steps.
std::span<std::byte> map_pattern(std::size_t size, std::uint64_t seed);
void lay_tripwire_in(std::span<std::byte> bytes);
/// The same for an access to any of `pages`. Other mappings of the same memory stay as they are.
void lay_tripwire_over(std::span<std::byte> pages);

/// Whether a peer makes copies that it may have to stop, which takes restartable sequences.
bool has_rseq();

}  // namespace weft::test
