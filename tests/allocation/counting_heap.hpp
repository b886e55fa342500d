// Counts the heap allocations of every thread in this program.
#pragma once

#include <cstdint>

namespace weft::test {

/// Why nothing can be counted in this build, or null if it can.
const char* why_allocations_are_not_counted();

/// Calls so far to `malloc` and its relatives, which `operator new` uses too.
std::uint64_t allocations();

}  // namespace weft::test
