// What a process holds of the system, by the kernel's own count.
#pragma once

#include <cstddef>
#include <ostream>
#include <span>
#include <vector>

namespace weft::test {

struct Holdings {
  std::size_t descriptors = 0;
  std::size_t shared_mappings = 0;
  std::size_t threads = 0;
  friend bool operator==(const Holdings&, const Holdings&) = default;
};
std::ostream& operator<<(std::ostream& stream, const Holdings& held);

/// This process's.
Holdings holdings();
/// Where this process has allocated regions mapped, its own and its peers'.
std::vector<std::span<std::byte>> mapped_regions();
/// This process's resident memory in bytes, without its code, and without what the heap holds free.
std::size_t memory_in_use();
/// What this process has allocated and not freed, in bytes.
std::size_t heap_in_use();
/// All that this process has mapped, in bytes.
std::size_t address_space();

/// The number in an environment variable that makes a long run of a test, or `usual`.
std::size_t count_from(const char* variable, std::size_t usual);

}  // namespace weft::test
