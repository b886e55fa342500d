// Copy loops for processors that have AVX2.
#include "engine/copy.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "engine/system.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace weft::detail {

bool outgrows_cache(std::size_t size) noexcept {
  // Large servers report the sum over their dies, but a core fills only its own die's share.
  static const std::size_t cache = [] {
    const long reported = ::sysconf(_SC_LEVEL3_CACHE_SIZE);
    return std::clamp(reported > 0 ? static_cast<std::size_t>(reported) : 0, 8 * mib, 32 * mib);
  }();
  return size >= cache / 2;
}

#ifdef __x86_64__
namespace {
// NOLINTBEGIN(portability-simd-intrinsics)
/// Whole lines, to an aligned place.
template <bool IsStreaming>
[[gnu::target("avx2")]] void copy_lines(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  for (std::size_t done = 0; done < size; done += cache_line) {
    const auto* source = reinterpret_cast<const __m256i*>(from + done);
    auto* destination = reinterpret_cast<__m256i*>(to + done);
    const __m256i low = _mm256_loadu_si256(source);
    const __m256i high = _mm256_loadu_si256(source + 1);
    if constexpr (IsStreaming) {
      _mm256_stream_si256(destination, low);
      _mm256_stream_si256(destination + 1, high);
    } else {
      _mm256_store_si256(destination, low);
      _mm256_store_si256(destination + 1, high);
    }
  }
}
// NOLINTEND(portability-simd-intrinsics)

template <bool IsStreaming>
void copy_by_lines(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  if (size < kib || __builtin_cpu_supports("avx2") == 0) {
    std::memcpy(to, from, size);
    return;
  }
  const std::size_t head = -reinterpret_cast<std::uintptr_t>(to) % cache_line;
  const std::size_t body = (size - head) / cache_line * cache_line;
  std::memcpy(to, from, head);
  copy_lines<IsStreaming>(to + head, from + head, body);
  std::memcpy(to + head + body, from + head + body, size - head - body);
}
}  // namespace

void copy_medium(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  copy_by_lines<false>(to, from, size);
}
void copy_streaming(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  copy_by_lines<true>(to, from, size);
}
void finish_streaming() noexcept { _mm_sfence(); }
#else
void copy_medium(std::byte* to, const std::byte* from, std::size_t size) noexcept { std::memcpy(to, from, size); }
void copy_streaming(std::byte* to, const std::byte* from, std::size_t size) noexcept { std::memcpy(to, from, size); }
void finish_streaming() noexcept {}
#endif

}  // namespace weft::detail
