// Stands in for the C library's allocation functions: counts each call, and hands it on to glibc's own.
#include "allocation/counting_heap.hpp"

#include "support/sanitizers.hpp"

#include <atomic>
#include <cerrno>
#include <cstddef>

namespace {
// Relaxed: a reader has waited for the operations that it measures, and that orders their allocations before it.
constinit std::atomic<std::uint64_t> count{0};
}  // namespace

std::uint64_t weft::test::allocations() { return count.load(std::memory_order_relaxed); }

#if WEFT_TEST_SANITIZED

const char* weft::test::why_allocations_are_not_counted() { return "the sanitizer needs its own malloc"; }

#elif !defined(__GLIBC__)

const char* weft::test::why_allocations_are_not_counted() { return "counting needs glibc's __libc_malloc"; }

#else

const char* weft::test::why_allocations_are_not_counted() { return nullptr; }

namespace {
void* counted(void* block) {
  count.fetch_add(1, std::memory_order_relaxed);
  return block;
}
}  // namespace

extern "C" {

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): glibc's names.
void* __libc_malloc(std::size_t size);
void* __libc_calloc(std::size_t items, std::size_t size);
void* __libc_realloc(void* block, std::size_t size);
void* __libc_memalign(std::size_t alignment, std::size_t size);
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

void* malloc(std::size_t size) noexcept { return counted(__libc_malloc(size)); }
void* calloc(std::size_t items, std::size_t size) noexcept { return counted(__libc_calloc(items, size)); }
void* realloc(void* block, std::size_t size) noexcept { return counted(__libc_realloc(block, size)); }
void* memalign(std::size_t alignment, std::size_t size) noexcept { return counted(__libc_memalign(alignment, size)); }
void* aligned_alloc(std::size_t alignment, std::size_t size) noexcept { return memalign(alignment, size); }
int posix_memalign(void** block, std::size_t alignment, std::size_t size) noexcept {
  *block = memalign(alignment, size);
  return *block != nullptr ? 0 : ENOMEM;
}

}  // extern "C"

#endif
