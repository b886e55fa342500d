// Checking an address that a caller gives as a number, before a peer's put could fault on it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace weft::python {

/// Whether this process may write to all of these host addresses. Refuses a range that it may not even read.
bool is_writable_host_range(std::uintptr_t address, std::size_t length);

/// Whether the pages of the first and the last byte may be written. It costs a system call for each.
bool has_writable_ends(std::span<const std::byte> bytes);

}  // namespace weft::python
