// Tells ThreadSanitizer about the order that an atomic word in shared memory gives.
//
// Two ends in one process map a memory file at different addresses, so the sanitizer takes the release store and the
// acquire load for accesses to unrelated words. These hints name a word by its file and offset instead. They order only
// the threads that really use that word, so a race elsewhere is still reported. In other builds they compile to
// nothing.
#pragma once

#include <sys/types.h>

#include "engine/support/system.hpp"

namespace weft::detail {

#ifdef WEFT_THREAD_SANITIZER
/// Call just before the release store to `word`.
void hint_release(const void* word) noexcept;
/// Call just after the acquire load that saw that store.
void hint_acquire(const void* word) noexcept;
void hint_mapped(std::span<const std::byte> bytes, ino_t file);
void hint_unmapped(const std::byte* start) noexcept;
#else
inline void hint_release(const void* /*word*/) noexcept {}
inline void hint_acquire(const void* /*word*/) noexcept {}
inline void hint_mapped(std::span<const std::byte> /*bytes*/, ino_t /*file*/) noexcept {}
inline void hint_unmapped(const std::byte* /*start*/) noexcept {}
#endif

}  // namespace weft::detail
