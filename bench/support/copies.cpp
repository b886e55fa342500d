// The streaming copy leaves the lines that it would not fill to `memcpy`.
#include "support/copies.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace weft::bench {
namespace {

#ifdef __x86_64__
[[gnu::target("avx2")]] void copy_streaming(std::byte* to, const std::byte* from, std::size_t size) {
  std::size_t at = std::min(size, -reinterpret_cast<std::uintptr_t>(to) % cache_line);
  std::memcpy(to, from, at);
  for (; at + cache_line <= size; at += cache_line) {
    const auto* source = reinterpret_cast<const __m256i*>(from + at);
    auto* target = reinterpret_cast<__m256i*>(to + at);
    const __m256i low = _mm256_loadu_si256(source), high = _mm256_loadu_si256(source + 1);
    _mm256_stream_si256(target, low);
    _mm256_stream_si256(target + 1, high);
  }
  std::memcpy(to + at, from + at, size - at);
  _mm_sfence();  // A later release store does not order streaming stores.
}
#endif

}  // namespace

void copy_plain(std::byte* to, const std::byte* from, std::size_t size) { std::memcpy(to, from, size); }

Copy streaming_copy() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return copy_streaming;
#endif
  return nullptr;
}

}  // namespace weft::bench
