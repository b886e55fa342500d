// Checking an address that a caller gives as a number, before a peer's put could fault on it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace weft::python {

/// Whether this process may write to all of these host addresses. Refuses a range that it may not even read.
bool is_writable_host_range(std::uintptr_t address, std::size_t length);

}  // namespace weft::python
