// Counts heap allocations, by standing in front of the functions that `new`, Asio and libibverbs call.
#include "figures.hpp"

#include <atomic>
#include <cerrno>

namespace {
// Relaxed: the thread that reads it also drives the workers.
constinit std::atomic<std::uint64_t> heap_calls{0};
}  // namespace

std::uint64_t weft::bench::heap_allocations() { return heap_calls.load(std::memory_order_relaxed); }

// Defines `name` to count, and then to call glibc's own function.
#define WEFT_COUNT(name, own, parameters, arguments)    \
  extern "C" void* own parameters;                      \
  extern "C" void* name parameters noexcept {           \
    heap_calls.fetch_add(1, std::memory_order_relaxed); \
    return own arguments;                               \
  }

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): glibc's names.
WEFT_COUNT(malloc, __libc_malloc, (std::size_t size), (size))
WEFT_COUNT(calloc, __libc_calloc, (std::size_t items, std::size_t size), (items, size))
WEFT_COUNT(realloc, __libc_realloc, (void* block, std::size_t size), (block, size))
WEFT_COUNT(aligned_alloc, __libc_memalign, (std::size_t alignment, std::size_t size), (alignment, size))
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

extern "C" int posix_memalign(void** block, std::size_t alignment, std::size_t size) noexcept {
  return (*block = aligned_alloc(alignment, size)) == nullptr ? ENOMEM : 0;
}
